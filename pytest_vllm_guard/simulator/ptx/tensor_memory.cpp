#include "tensor_memory.h"

#include <algorithm>
#include <bit>
#include <string>

#include "errors.h"
#include "warp.h"

namespace ptx {

using std::to_string;

uint32_t TensorMemory::units_of(uint32_t first, uint32_t count) {
  if (first >= kColumns || count > kColumns - first) return ~0u;
  return (2u << (first + count - 1) / kUnit) - (1u << first / kUnit);
}

void TensorMemory::check_size(uint32_t columns) {
  if (columns < kUnit || columns > kColumns || !std::has_single_bit(columns)) {
    throw Fault("tensor memory does not come in " + to_string(columns) + " columns");
  }
}

uint32_t TensorMemory::allocate(uint32_t columns) {
  check_size(columns);
  if (!may_allocate_) throw Fault("the block has given up its right to allocate tensor memory");
  if (!cells_) cells_.reset(new Plane[kQuarters * kColumns]);
  for (uint32_t first = 0; first < kColumns; first += columns) {
    if (allocated_ & units_of(first, columns)) continue;
    allocated_ |= units_of(first, columns);
    for (uint32_t quarter = 0; quarter < kQuarters; ++quarter) {
      std::fill_n(this->columns(quarter, first, columns), columns, filled_with(~0u));
    }
    return first;
  }
  throw Unknown("an allocation that has to wait for tensor memory");
}

void TensorMemory::deallocate(uint32_t address, uint32_t columns) {
  check_size(columns);
  if (address % kUnit || units_of(address, columns) & ~allocated_) {
    throw Fault("tensor memory that is not allocated is freed");
  }
  allocated_ &= ~units_of(address, columns);
}

Plane* TensorMemory::columns(uint32_t quarter, uint32_t first, uint32_t count) {
  if (units_of(first, count) & ~allocated_) {
    throw Fault("out-of-bounds access: " + to_string(count) + " columns at column " +
                to_string(first) + " of tensor memory, of which " +
                to_string(std::popcount(allocated_) * kUnit) + " are allocated");
  }
  return &cells_[quarter * kColumns + first];
}

}  // namespace ptx
