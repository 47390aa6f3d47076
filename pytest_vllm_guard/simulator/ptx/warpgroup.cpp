// Hopper's wgmma. Each warp computes its 16 rows when it issues the instruction, since PTX may copy
// the sums at once. For races, it goes on reading until it is awaited.
#include "decoder.h"
#include "errors.h"
#include "product.h"
#include "scheduler.h"

namespace ptx {
namespace {

constexpr int kDepth = 2;

// A matrix in shared memory, as a descriptor gives it.
class SharedMatrix {
 public:
  SharedMatrix(Warp& warp, const Plane* descriptor, bool is_transposed)
      : memory_(*warp.memory), is_transposed_(is_transposed) {
    const uint64_t bits = wide_address(descriptor, {}, 0);
    const auto field = [&](int start) { return (bits >> start & 0x3fff) << 4; };
    start_ = field(0), leading_ = field(16), stride_ = field(32);
    row_bytes_ = 256 >> (bits >> 62);
    if (row_bytes_ > 128) throw Unknown("`wgmma` on a matrix that is not swizzled");
    if (bits >> 49 & 7) throw Unknown("`wgmma` on a matrix with a base offset");
  }

  // The 8 rows from `first`, and the 16 bytes at this depth.
  Plane fragment(uint32_t first, uint32_t depth) const {
    const uint32_t across = 2 * first;
    const uint32_t corner =
        start_ + (is_transposed_ ? (across & (row_bytes_ - 1)) + across / row_bytes_ * leading_ +
                                       depth * stride_
                                 : first / kFragmentRows * stride_ + depth * kRowBytes);
    const Plane rows = gather_fragment([&](int row) {
      return memory_.shared(swizzle(corner + row * row_bytes_, row_bytes_), kRowBytes);
    });
    return is_transposed_ ? transposed(rows) : rows;
  }

 private:
  Memory& memory_;
  bool is_transposed_;
  uint32_t start_, leading_, stride_, row_bytes_;
};

// The operands after the lanes. The detail is the number of columns.
enum Operand { kAccumulates = 1, kLeftIsTransposed, kRightIsTransposed, kSaturates, kRight, kLeft };

template <typename Element, bool kLeftIsShared>
__attribute__((flatten)) void multiply(Warp& warp, const Instruction& instruction, Mask) {
  const auto flag = [&](Operand which) { return warp.operand(instruction, which).lane[0] & 1; };
  if (warp.watch) warp.watch->start_product();
  Plane loaded[2 * kDepth];
  const Plane* left[2 * kDepth];
  for (int i = 0; i < 2 * kDepth; ++i) {
    if (kLeftIsShared) {
      const SharedMatrix matrix(warp, &warp.operand(instruction, kLeft), flag(kLeftIsTransposed));
      loaded[i] = matrix.fragment(warp.index % kWarpsInGroup * 16 + i % 2 * kFragmentRows, i / 2);
    }
    left[i] = kLeftIsShared ? &loaded[i] : &warp.operand(instruction, kLeft + i);
  }
  const LeftFactor<Element, kDepth> factor(left);
  const SharedMatrix matrix(warp, &warp.operand(instruction, kRight), flag(kRightIsTransposed));
  const Plane zero = {};
  const Plane* const zeros[] = {&zero, &zero, &zero, &zero};
  int operand = kLeft + (kLeftIsShared ? 1 : 2 * kDepth);
  for (uint32_t column = 0; column < instruction.detail; column += kFragmentRows) {
    const Plane near = matrix.fragment(column, 0), far = matrix.fragment(column, 1);
    const Plane* const right[] = {&near, &far};
    Plane* sums[4];
    for (Plane*& each : sums) each = &warp.operand(instruction, operand++);
    multiply_add(factor, right, flag(kAccumulates) ? sums : zeros, sums, flag(kSaturates));
  }
}

void commit(Warp& warp, const Instruction&, Mask) {
  if (warp.watch) warp.watch->commit_products();
}

void wait(Warp& warp, const Instruction& instruction, Mask) {
  if (warp.watch) warp.watch->await_products(warp.operand(instruction, 2).lane[0]);
}

bool decode_product(Decoder& d) {
  const auto shape = d.take_starting_with("m64n");
  const Text result = d.take_type(), type = d.take_type();
  if (!shape || d.take_type() != type) return false;
  const auto sizes = split(*shape, "k");
  const uint32_t columns = parse_number(sizes.at(0));
  if (parse_number(sizes.back()) * bits_of(type) != 8 * kRowBytes * kDepth) return false;
  const Text sums = d.take_operand(), left = d.take_operand(), right = d.take_operand();
  const bool left_is_shared = left[0] != '{', can_transpose = bits_of(type) == 16;
  d.gather();
  d.read(d.take_operand(), 1);
  if (result != "s32" && (d.take_operand() != "1" || d.take_operand() != "1")) {
    d.reject("a negated factor");
  }
  d.read(can_transpose && left_is_shared ? d.take_operand() : "0");
  d.read(can_transpose ? d.take_operand() : "0");
  d.read_constant(result == "s32" && d.take("satfinite"));
  d.read(right, 64);
  if (d.read_vector(left, left_is_shared ? 64 : 32) != (left_is_shared ? 1 : 2 * kDepth))
    return false;
  if (d.read_vector(sums) != columns / 2) return false;  // They keep their planes, being read too.
  return with_factor_format(type, result, [&]<typename Element>(Element) {
    return d.emit(left_is_shared ? multiply<Element, true> : multiply<Element, false>, columns);
  });
}

}  // namespace

bool decode_warpgroup(Decoder& d) {
  if (!d.is("wgmma")) return false;
  d.require({"sync", "aligned"});
  if (d.take("mma_async")) return decode_product(d);
  if (d.take("fence")) return emit_nothing(d);
  if (d.take("commit_group")) return d.emit(commit);
  if (!d.take("wait_group")) return false;
  // After it, one thread may give back the shared memory that all four warps have read.
  d.read_special(kWarpgroupBarrier);
  d.read_constant(kWarpsInGroup * kLanes);
  d.read(d.take_operand());
  return d.emit(Flow::kBarrier, wait);
}

}  // namespace ptx
