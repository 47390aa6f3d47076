// Both factors become floats, with a plane for 32 rows at one depth. Each quarter of tensor memory
// then gets the product of one such strip on the left with all or a part of the right factor.
#include "tensor_product.h"

#include <string>

#include "described_matrix.h"
#include "formats.h"
#include "warp.h"

namespace ptx {
namespace {

using Kind = TensorProduct::Kind;

constexpr uint32_t kChunk = DescribedMatrix::kChunk;
constexpr uint32_t kWordsDeep = 8, kDeepest = 64, kMostColumns = 256;

// 32 rows of a factor, by depth.
struct alignas(kVectorBytes) Strip {
  float at[kDeepest][kLanes];
};

using Widen = void (*)(const Plane& words, uint32_t shift, float* values);

template <typename Element>
void widen(const Plane& words, uint32_t shift, float* __restrict values) {
  for (int lane = 0; lane < kLanes; ++lane)
    values[lane] = Element::decode(words.lane[lane] >> shift);
}

// One narrower than its slot is packed in shared memory: 16 of them at the start of each chunk.
struct Element {
  Widen widen;
  uint32_t bits, slot_bits;

  uint32_t depth() const { return kWordsDeep * 32 / slot_bits; }
};

Element element_of(Kind kind, uint32_t code) {
  constexpr Element kNone = {};
  constexpr Element kHalves[8] = {{widen<F16>, 16, 16}, {widen<BF16>, 16, 16}};
  constexpr Element kSingles[8] = {kNone, kNone, {widen<TF32>, 32, 32}};
  constexpr Element kBytes[8] = {{widen<E4M3>, 8, 8}, {widen<E5M2>, 8, 8}, kNone,
                                 {widen<E2M3>, 6, 8}, {widen<E3M2>, 6, 8}, {widen<E2M1>, 4, 8}};
  constexpr Element kIntegers[8] = {{widen<SmallInteger<8, false>>, 8, 8},
                                    {widen<SmallInteger<8, true>>, 8, 8}};
  constexpr Element kNibbles[8] = {kNone, {widen<E2M1>, 4, 4}};
  const Element* const by_kind[] = {kHalves, kSingles, kBytes,  kIntegers,
                                    kBytes,  kNibbles, kNibbles};
  if (!by_kind[kind][code].widen) throw Fault("an instruction descriptor names no type");
  return by_kind[kind][code];
}

// What the instruction descriptor says of one factor.
struct Factor {
  Element element;
  bool is_negated, is_transposed;
  uint32_t first_scale;  // The byte of its word.

  // From the words of 32 rows.
  void unpack(const Plane* words, Strip& strip) const {
    const uint32_t in_word = 32 / element.slot_bits;
    for (uint32_t word = 0; word < kWordsDeep; ++word) {
      for (uint32_t part = 0; part < in_word; ++part) {
        element.widen(words[word], part * element.slot_bits, strip.at[word * in_word + part]);
      }
    }
  }

  // `place` gives the matrix and the row for a lane, or no matrix. Its runs are multiples of 8.
  void read(auto place, Strip& strip) const {
    if (is_transposed) return read_transposed(place, strip);
    Plane words[kWordsDeep] = {};
    for (uint32_t lane = 0; lane < kLanes; ++lane) {
      const auto [matrix, row] = place(lane);
      for (uint32_t chunk = 0; matrix && chunk < 2; ++chunk) {
        uint32_t four[4];
        std::memcpy(four, matrix->along_depth(row, chunk), kChunk);
        if (element.bits < element.slot_bits) spread_to_bytes(four);
        for (int i = 0; i < 4; ++i) words[4 * chunk + i].lane[lane] = four[i];
      }
    }
    unpack(words, strip);
  }

  void spread_to_bytes(uint32_t (&four)[4]) const {
    unsigned __int128 packed;
    std::memcpy(&packed, four, kChunk);
    for (uint32_t i = 0; i < kChunk; ++i) {
      reinterpret_cast<uint8_t*>(four)[i] = packed >> i * element.bits;
    }
  }

  void read_transposed(auto place, Strip& strip) const {
    if (element.bits < 8) throw Fault("a factor of fewer than 8 bits is transposed");
    if (element.bits == 8) return read_transposed<uint8_t>(place, strip);
    element.bits == 16 ? read_transposed<uint16_t>(place, strip)
                       : read_transposed<uint32_t>(place, strip);
  }

  template <typename Code>
  void read_transposed(auto place, Strip& strip) const {
    constexpr uint32_t kInChunk = kChunk / sizeof(Code), kRun = std::min(kInChunk, 8u);
    for (uint32_t depth = 0; depth < element.depth(); ++depth) {
      Code codes[kLanes] = {};
      for (uint32_t lane = 0; lane < kLanes; lane += kRun) {
        const auto [matrix, row] = place(lane);
        if (!matrix) continue;
        const char* chunk = matrix->across_depth(depth, row / kInChunk);
        std::memcpy(&codes[lane], chunk + row % kInChunk * sizeof(Code), kRun * sizeof(Code));
      }
      Plane words;
      std::copy_n(codes, kLanes, words.lane);
      element.widen(words, 0, strip.at[depth]);
    }
  }
};

struct Place {
  const DescribedMatrix* matrix;
  uint32_t row;
};

using Vector = float __attribute__((vector_size(kVectorBytes)));
constexpr uint32_t kVectors = sizeof(Plane) / kVectorBytes;

// So many columns' sums fit the host's registers.
constexpr uint32_t kAtOnce = kVectors == 2 ? 8 : 2;

void multiply(const Strip& left, const Strip& right, uint32_t first, uint32_t depths,
              Plane (&products)[kAtOnce]) {
  Vector sums[kAtOnce][kVectors] = {};
  for (uint32_t depth = 0; depth < depths; ++depth) {
#pragma GCC unroll 8
    for (uint32_t column = 0; column < kAtOnce; ++column) {
#pragma GCC unroll 4
      for (uint32_t i = 0; i < kVectors; ++i) {
        sums[column][i] +=
            reinterpret_cast<const Vector*>(left.at[depth])[i] * right.at[depth][first + column];
      }
    }
  }
#pragma GCC unroll 16
  for (uint32_t i = 0; i < kAtOnce * kVectors; ++i) {
    reinterpret_cast<Vector*>(products)[i] = sums[i / kVectors][i % kVectors];
  }
}

class Computation {
 public:
  explicit Computation(const TensorProduct& product) : product_(product), form_(product.form) {
    const auto field = [&](int start, int bits) {
      return product.description >> start & ((1u << bits) - 1);
    };
    const bool is_scaled = form_.scales_in_a_row;
    if (field(2, 1)) throw Unknown("`tcgen05.mma` on a sparse matrix");
    if (is_scaled ? field(31, 1) : field(30, 2))
      throw Unknown("`tcgen05.mma` of this depth or shift");
    left_ = {element_of(form_.kind, field(7, 3)), !!field(13, 1), !!field(15, 1), field(29, 2)};
    right_ = {element_of(form_.kind, field(10, 3)), !!field(14, 1), !!field(16, 1), field(4, 2)};
    sums_type_ = is_scaled ? kSingle : static_cast<SumsType>(field(4, 2));
    saturates_ = field(3, 1);
    widen_scales_ = field(23, 1) ? widen<UE8M0> : widen<UE4M3>;
    rows_ = field(24, 5) * 16 >> form_.is_for_a_pair;
    columns_ = field(17, 6) * 8;
    check_description();
    is_sparse_in_lanes_ = rows_ == 64 && !form_.is_for_a_pair && !form_.keeps_weights;
    parts_ = is_sparse_in_lanes_ ? 1 : kQuarters * kLanes / rows_;
  }

  void run(std::span<Memory* const> blocks) {
    // Each block of a pair has half of the right factor, and both need all of it.
    const DescribedMatrix halves[] = {{*blocks.front(), product_.right},
                                      {*blocks.back(), product_.right}};
    const uint32_t in_block = columns_ / blocks.size(), width = columns_ / parts_;
    for (uint32_t part = 0; part < parts_; ++part) {
      Strip right[kMostColumns / kLanes];
      for (uint32_t first = 0; first < width; first += kLanes) {
        const auto place = [&](uint32_t lane) -> Place {
          const uint32_t column = part * width + first + lane;
          if (first + lane >= width) return {};
          return column < in_block ? Place{halves, column} : Place{halves + 1, column - in_block};
        };
        right_.read(place, right[first / kLanes]);
      }
      for (size_t block = 0; block < blocks.size(); ++block) {
        for (uint32_t strip = 0; strip < kQuarters / parts_; ++strip) {
          const uint32_t quarter = part * (kQuarters / parts_) + strip;
          run_quarter(*blocks[block], quarter, strip, right, ~product_.disabled[block][quarter]);
        }
      }
    }
  }

 private:
  enum SumsType { kHalf, kSingle, kInteger };

  void check_description() const {
    const bool has_rows = rows_ == 128 || rows_ == 64 || (rows_ == 32 && form_.keeps_weights);
    const uint32_t step = form_.keeps_weights ? 32 : 8 << form_.is_for_a_pair;
    if (!has_rows || !columns_ || columns_ > kMostColumns || columns_ % step) {
      throw Fault("there is no product of " + std::to_string(rows_ << form_.is_for_a_pair) +
                  " rows and " + std::to_string(columns_) + " columns");
    }
    if (form_.kind == Kind::kI8 ? sums_type_ != kInteger : sums_type_ > kSingle) {
      throw Fault("an instruction descriptor names no type for the sums");
    }
    if (form_.scales_in_a_row && (left_.first_scale | right_.first_scale) % form_.scales_in_a_row) {
      throw Fault("misaligned access: block scales start within a group");
    }
    if (form_.is_left_in_tensors && left_.element.bits < left_.element.slot_bits) {
      throw Unknown("`tcgen05.mma` on padded elements in tensor memory");
    }
  }

  void run_quarter(Memory& memory, uint32_t quarter, uint32_t strip, const Strip* right,
                   Mask lanes) {
    const TensorAddress address(product_.sums);
    if (address.lane && !(is_sparse_in_lanes_ && address.lane == 16)) {
      throw Fault("a product's sums start at lane " + std::to_string(address.lane));
    }
    if (is_sparse_in_lanes_) lanes &= 0xffffu << address.lane;
    Strip left, scaled;
    read_left(memory, quarter, strip, address.lane, left);
    if (form_.scales_in_a_row) {
      scale(left, scales_at(memory, quarter, product_.left_scales + strip), left_, left);
    }
    const uint32_t width = columns_ / parts_;
    Plane* const sums = memory.tensors.columns(quarter, address.column, width);
    for (uint32_t column = 0; column < width; column += kAtOnce) {
      const Strip& plain = right[column / kLanes];
      if (form_.scales_in_a_row && column % kLanes == 0) {
        const uint32_t own = product_.right_scales + column / kLanes;
        scale(plain, scales_at(memory, quarter, own), right_, scaled);
      }
      Plane products[kAtOnce];
      multiply(left, form_.scales_in_a_row ? scaled : plain, column % kLanes, left_.element.depth(),
               products);
      for (uint32_t i = 0; i < kAtOnce; ++i) add(products[i], sums[column + i], lanes);
    }
  }

  void read_left(Memory& memory, uint32_t quarter, uint32_t strip, uint32_t first_lane,
                 Strip& left) const {
    if (form_.is_left_in_tensors) {
      const TensorAddress address(product_.left);
      if (address.lane != first_lane) throw Fault("a product's factor and sums differ in lanes");
      return left_.unpack(memory.tensors.columns(quarter, address.column, kWordsDeep), left);
    }
    const DescribedMatrix matrix(memory, product_.left);
    const uint32_t height = is_sparse_in_lanes_ ? 16 : kLanes;
    const auto place = [&](uint32_t lane) -> Place {
      return lane - first_lane < height ? Place{&matrix, strip * height + lane - first_lane}
                                        : Place{};
    };
    left_.read(place, left);
  }

  // Each tensor core reads the copy in its own quarter. CUTLASS leaves a byte's number in the lane.
  static const Plane& scales_at(Memory& memory, uint32_t quarter, uint32_t address) {
    return *memory.tensors.columns(quarter, TensorAddress(address).column, 1);
  }

  void scale(const Strip& plain, const Plane& words, const Factor& factor, Strip& scaled) const {
    const uint32_t run = factor.element.depth() / form_.scales_in_a_row;
    for (uint32_t i = 0; i < form_.scales_in_a_row; ++i) {
      alignas(kVectorBytes) float scales[kLanes];
      widen_scales_(words, 8 * (factor.first_scale + i), scales);
      for (uint32_t depth = i * run; depth < (i + 1) * run; ++depth) {
        for (uint32_t part = 0; part < kVectors; ++part) {
          reinterpret_cast<Vector*>(scaled.at[depth])[part] =
              reinterpret_cast<const Vector*>(plain.at[depth])[part] *
              reinterpret_cast<const Vector*>(scales)[part];
        }
      }
    }
  }

  // A float holds one instruction's product of integers exactly.
  __attribute__((always_inline)) void add(const Plane& product, Plane& sums, Mask lanes) const {
    const float sign = left_.is_negated == right_.is_negated ? 1 : -1;
    const float weight = float_of((127 - form_.halvings) << 23);
    const uint32_t kept = -uint32_t{product_.accumulates};
    Plane result;
    const auto add_as = [&]<typename F>(F) {
      for (int lane = 0; lane < kLanes; ++lane) {
        result.lane[lane] = F::encode(F::decode(sums.lane[lane] & kept) * weight +
                                      float_of(product.lane[lane]) * sign);
      }
    };
    if (sums_type_ == kSingle) add_as(F32());
    if (sums_type_ == kHalf) add_as(F16());
    for (int lane = 0; sums_type_ == kInteger && lane < kLanes; ++lane) {
      result.lane[lane] =
          add_whole(sums.lane[lane] & kept, float_of(product.lane[lane]), saturates_);
    }
    assign(sums, result, lanes);
  }

  const TensorProduct& product_;
  const TensorProduct::Form form_;
  Factor left_, right_;
  SumsType sums_type_;
  Widen widen_scales_;
  bool saturates_;
  uint32_t rows_, columns_;  // The rows are one block's.
  // With fewer than 128 rows, either each quarter uses 16 lanes, or the columns are cut into parts
  // that lie side by side in the lanes.
  bool is_sparse_in_lanes_;
  uint32_t parts_;
};

}  // namespace

void TensorProduct::compute(std::span<Memory* const> blocks) const {
  Computation(*this).run(blocks);
}

}  // namespace ptx
