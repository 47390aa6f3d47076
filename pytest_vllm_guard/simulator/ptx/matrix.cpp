// A warp's tensor-core instructions: ldmatrix, stmatrix, movmatrix and mma.
#include "decoder.h"
#include "product.h"
#include "warp.h"

namespace ptx {
namespace {

// The operands are the lanes, the rows' addresses, and as many fragments as the detail says.
template <bool kLoads>
void locate_rows(Warp& warp, const Instruction& instruction, Memory::Pointers& rows) {
  warp.memory->locate(&warp.operand(instruction, 1), instruction.addresses[0], warp.index,
                      kAllLanes >> (kLanes - kFragmentRows * instruction.detail), kRowBytes,
                      kLoads ? Use::kRead : Use::kWrite, rows);
}

template <bool kLoads, bool kTransposes>
void move_fragments(Warp& warp, const Instruction& instruction, Mask) {
  Memory::Pointers rows;
  locate_rows<kLoads>(warp, instruction, rows);
  for (uint32_t i = 0; i < instruction.detail; ++i) {
    Plane& operand = warp.operand(instruction, 2 + i);
    char** own = &rows[kFragmentRows * i];
    Plane fragment = kLoads ? gather_fragment([&](int row) { return own[row]; }) : operand;
    if (kTransposes) fragment = transposed(fragment);
    if (kLoads) {
      operand = fragment;
    } else {
      for (int row = 0; row < kFragmentRows; ++row) {
        std::memcpy(own[row], &fragment.lane[4 * row], kRowBytes);
      }
    }
  }
}

// Blackwell's transposition of bytes. A load has 16 rows for two fragments, and a store 8 for one.
template <bool kLoads>
void move_bytes(Warp& warp, const Instruction& instruction, Mask) {
  Memory::Pointers rows;
  locate_rows<kLoads>(warp, instruction, rows);
  for (uint32_t i = 0; i < instruction.detail; ++i) {
    char* const bytes = reinterpret_cast<char*>(&warp.operand(instruction, 2 + i));
    for (int at = 0; at < 4 * kLanes; ++at) {
      const int lane = at / 4, byte = at % 4;
      if (kLoads) {
        bytes[at] = rows[i / 2 * 16 + lane % 4 * 4 + byte][lane / 4 + i % 2 * 8];
      } else {
        rows[i * 8 + lane % 4 * 2 + byte % 2][lane / 4 + byte / 2 * 8] = bytes[at];
      }
    }
  }
}

template <bool kLoads>
bool decode_fragment_move(Decoder& d) {
  const bool moves_bytes = d.take(kLoads ? "m16n16" : "m16n8");
  d.require({moves_bytes ? "trans" : "m8n8"});
  const auto doublings = d.take_one_of({"x1", "x2", "x4"});
  if (!doublings || d.take_type() != (moves_bytes ? "b8" : "b16")) return false;
  const Text first = d.take_operand(), second = d.take_operand();
  d.read_address(kLoads ? second : first, d.take_space());
  const size_t count = kLoads ? d.write_vector(first) : d.read_vector(second);
  if (moves_bytes) {
    return count == 1u << (*doublings + kLoads) && count <= 4 && d.emit(move_bytes<kLoads>, count);
  }
  const Handler handler =
      d.take("trans") ? move_fragments<kLoads, true> : move_fragments<kLoads, false>;
  return count == 1u << *doublings && d.emit(handler, count);
}

void transpose(Warp& warp, const Instruction& instruction, Mask) {
  warp.operand(instruction, 1) = transposed(warp.operand(instruction, 2));
}

bool decode_transposition(Decoder& d) {
  d.require({"m8n8", "trans"});
  d.write(d.take_operand());
  d.read(d.take_operand());
  return d.take_type() == "b16" && d.emit(transpose);
}

// The operands are the lanes, then the planes of d, a, b and c in d = a * b + c. The detail is 1
// if sums of integers saturate.
template <typename Element, int kDepth>
__attribute__((flatten)) void multiply(Warp& warp, const Instruction& instruction, Mask) {
  constexpr int kLeft = 4, kRight = kLeft + 2 * kDepth, kSums = kRight + kDepth;
  Plane* planes[kSums + 4];
  for (int i = 0; i < kSums + 4; ++i) planes[i] = &warp.operand(instruction, 1 + i);
  const LeftFactor<Element, kDepth> factor(planes + kLeft);
  multiply_add(factor, planes + kRight, planes + kSums, planes, instruction.detail);
}

bool decode_mma(Decoder& d) {
  d.require({"row", "col"});
  const auto width = d.take_starting_with("m16n8k");
  const Text result = d.take_type(), left = d.take_type(), right = d.take_type(),
             sum = d.take_type();
  if (!width || result != sum || left != right) return false;
  const size_t depth = parse_number(*width) * bits_of(left) / (8 * kRowBytes);
  if (d.write_vector(d.take_operand()) != 4 || d.read_vector(d.take_operand()) != 2 * depth ||
      d.read_vector(d.take_operand()) != depth || d.read_vector(d.take_operand()) != 4) {
    return false;
  }
  const bool saturates = sum == "s32" && d.take("satfinite");
  return with_factor_format(left, sum, [&]<typename Element>(Element) {
    return (depth == 1 || depth == 2) &&
           d.emit(depth == 1 ? multiply<Element, 1> : multiply<Element, 2>, saturates);
  });
}

}  // namespace

bool decode_matrix(Decoder& d) {
  if (!d.is("mma") && !d.is("ldmatrix") && !d.is("stmatrix") && !d.is("movmatrix")) return false;
  d.require({"sync", "aligned"});
  d.gather();
  if (d.is("mma")) return decode_mma(d);
  if (d.is("movmatrix")) return decode_transposition(d);
  return d.is("ldmatrix") ? decode_fragment_move<true>(d) : decode_fragment_move<false>(d);
}

}  // namespace ptx
