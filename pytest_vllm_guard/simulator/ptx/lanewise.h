// Makes an instruction of a function of one lane's operands.
#pragma once

#include <utility>

#include "decoder.h"
#include "formats.h"
#include "warp.h"

namespace ptx {

template <typename Format>
constexpr int kWidth = 8 * sizeof(typename Format::Bits);

template <typename Format>
typename Format::Value value_in(const Plane* planes, int lane) {
  if constexpr (kWidth<Format> == 64) {
    return Format::decode(planes[0].lane[lane] | uint64_t{planes[1].lane[lane]} << 32);
  } else {
    return Format::decode(planes->lane[lane]);
  }
}

// It computes the idle lanes too, so no function may trap.
template <typename Function, typename Result, typename... Sources>
__attribute__((flatten)) void run_lanewise(Warp& warp, const Instruction& instruction, Mask lanes) {
  Plane low, high;
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    const Plane* const sources[] = {&warp.operand(instruction, kIndex + 1)...};
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto bits = Result::encode(Function{}(value_in<Sources>(sources[kIndex], lane)...));
      low.lane[lane] = bits;
      if constexpr (kWidth<Result> == 64) high.lane[lane] = bits >> 32;
    }
  }(std::index_sequence_for<Sources...>{});
  Plane* const result = &warp.operand(instruction, 0);
  assign(result[0], low, lanes);
  if constexpr (kWidth<Result> == 64) assign(result[1], high, lanes);
}

template <typename Result, typename... Sources, typename Function>
bool lanewise(Decoder& decoder, Function) {
  decoder.write(decoder.take_operand(), kWidth<Result>);
  (decoder.read(decoder.take_operand(), kWidth<Sources>), ...);
  return decoder.emit(run_lanewise<Function, Result, Sources...>);
}

}  // namespace ptx
