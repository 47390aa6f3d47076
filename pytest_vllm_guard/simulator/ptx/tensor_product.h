// What one tcgen05.mma computes, from the values that its operands had when it was issued.
#pragma once

#include <span>

#include "memory.h"

namespace ptx {

struct TensorProduct {
  enum Kind : uint8_t { kF16, kTf32, kF8F6F4, kI8, kMxF8F6F4, kMxF4, kMxF4NvF4 };

  // What the instruction's name says.
  struct Form {
    Kind kind;
    uint8_t scales_in_a_row;  // 0 if it has no block scales.
    bool is_for_a_pair : 1, is_left_in_tensors : 1, keeps_weights : 1;
    uint8_t halvings;  // Of the earlier sums.
  };

  Form form;
  uint32_t sums, description, left_scales, right_scales;
  uint64_t left, right;
  bool accumulates;
  Mask disabled[2][kQuarters];

  // The blocks are the one that issued it, or both of its pair with the even one first.
  void compute(std::span<Memory* const> blocks) const;
};

}  // namespace ptx
