// A barrier in shared memory, which counts both arrivals and bytes still to be copied.
#pragma once

#include "warp.h"

namespace ptx {

class Mbarrier {
 public:
  // The one at an operand, which is the instruction's first address.
  static Mbarrier& at(Warp& warp, const Instruction& instruction, int operand, int lane);
  static Mbarrier& at(Warp& warp, uint32_t shared_address);

  void init(uint32_t arrivals);
  void count(Warp& warp, uint32_t arrivals, int32_t bytes_to_come);
  bool awaits_only_bytes() const { return !pending_ && bytes_; }
  uint32_t phase() const { return phase_; }
  bool has_passed(uint32_t parity) const { return phase_ != (parity & 1); }

 private:
  uint16_t expected_, pending_;
  int32_t bytes_ : 31;
  uint32_t phase_ : 1;
};

static_assert(sizeof(Mbarrier) == 8);

}  // namespace ptx
