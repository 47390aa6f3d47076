// Moves, selections, and addresses from one space to another.
#include <functional>

#include "lanewise.h"

namespace ptx {
namespace {

template <int kPlanes>
void copy(Warp& warp, const Instruction& instruction, Mask lanes) {
  for (int i = 0; i < kPlanes; ++i) {
    assign((&warp.operand(instruction, 0))[i], (&warp.operand(instruction, 1))[i], lanes);
  }
}

// The detail is the number of parts.
template <int kPartBits>
void pack(Warp& warp, const Instruction& instruction, Mask lanes) {
  Plane whole[2] = {};
  for (uint32_t i = 0; i < instruction.detail; ++i) {
    const Plane& part = warp.operand(instruction, 1 + i);
    Plane& word = whole[i * kPartBits / 32];
    for (int lane = 0; lane < kLanes; ++lane) {
      word.lane[lane] |= (part.lane[lane] & ~0u >> (32 - kPartBits)) << i * kPartBits % 32;
    }
  }
  for (uint32_t i = 0; i * 32 < instruction.detail * kPartBits; ++i) {
    assign((&warp.operand(instruction, 0))[i], whole[i], lanes);
  }
}

template <int kPartBits>
void unpack(Warp& warp, const Instruction& instruction, Mask lanes) {
  const Plane* whole = &warp.operand(instruction, instruction.detail);
  for (uint32_t i = 0; i < instruction.detail; ++i) {
    Plane part = whole[i * kPartBits / 32];
    for (uint32_t& each : part.lane) each >>= i * kPartBits % 32;
    assign(warp.operand(instruction, i), part, lanes);
  }
}

bool decode_mov(Decoder& d) {
  const int bits = bits_of(d.take_type());
  const Text to = d.take_operand(), from = d.take_operand();
  const size_t results = elements_of(to).size(), sources = elements_of(from).size();
  if (std::min(results, sources) != 1) return false;
  d.write_vector(to, bits / results);
  d.read_vector(from, bits / sources);
  if (results == 1 && sources == 1) return d.emit(bits == 64 ? copy<2> : copy<1>);
  const size_t parts = std::max(results, sources);
  if (bits % parts) return false;
  switch (bits / parts) {
    case 8:
      return d.emit(results == 1 ? pack<8> : unpack<8>, parts);
    case 16:
      return d.emit(results == 1 ? pack<16> : unpack<16>, parts);
    case 32:
      return d.emit(results == 1 ? pack<32> : unpack<32>, parts);
    default:
      return false;
  }
}

template <typename U>
bool decode_selection(Decoder& d) {
  using T = typename U::Value;
  return lanewise<U, U, U, Predicate>(d, [](T a, T b, uint32_t first) { return first ? a : b; });
}

bool decode_cvta(Decoder& d) {
  const bool to_window = d.take("to");
  const uint64_t window = window_of(d.take_space());
  if (d.take_type() != "u64") return false;
  d.write(d.take_operand(), 64);
  d.read(d.take_operand(), 64);
  if (!window) return d.emit(copy<2>);
  d.read_constant(to_window ? -window : window);
  return d.emit(run_lanewise<std::plus<>, U64, U64, U64>);
}

}  // namespace

void extend_to_64_bits(Warp& warp, const Instruction& instruction, Mask lanes) {
  Plane* planes = &warp.operand(instruction, 0);
  Plane high = planes[0];
  for (uint32_t& each : high.lane) each = -(each >> 31 & instruction.detail);
  assign(planes[1], high, lanes);
}

bool decode_move(Decoder& d) {
  if (d.is("mov")) return decode_mov(d);
  if (d.is("cvta")) return decode_cvta(d);
  if (!d.is("selp")) return false;
  return bits_of(d.take_type()) == 64 ? decode_selection<U64>(d) : decode_selection<U32>(d);
}

}  // namespace ptx
