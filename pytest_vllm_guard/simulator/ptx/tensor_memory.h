// Blackwell's tensor memory: 512 columns of 128 lanes, which a block allocates by the column. Each
// quarter of the lanes belongs to one warp of a group, and to one tensor core.
#pragma once

#include <memory>

#include "program.h"

namespace ptx {

constexpr uint32_t kQuarters = 4;

struct TensorAddress {
  uint32_t lane, column;

  explicit TensorAddress(uint32_t bits) : lane(bits >> 16), column(bits & 0xffff) {}
};

class TensorMemory {
 public:
  // Returns the first column. What has not been written reads as NaN.
  uint32_t allocate(uint32_t columns);
  void deallocate(uint32_t address, uint32_t columns);
  void forbid_allocations() { may_allocate_ = false; }

  void start_block() { allocated_ = 0, may_allocate_ = true; }
  bool is_in_use() const { return allocated_; }

  // A quarter of each of so many columns, in a row. All of them must be allocated.
  Plane* columns(uint32_t quarter, uint32_t first, uint32_t count);

 private:
  static constexpr uint32_t kColumns = 512, kUnit = 32;

  static uint32_t units_of(uint32_t first, uint32_t count);
  static void check_size(uint32_t columns);

  std::unique_ptr<Plane[]> cells_;
  uint32_t allocated_ = 0;  // A bit for each unit.
  bool may_allocate_ = true;
};

}  // namespace ptx
