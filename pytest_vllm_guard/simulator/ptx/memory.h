// A block's view of memory. Every access is checked for its bounds and its alignment.
#pragma once

#include <array>
#include <utility>
#include <vector>

#include "executor.h"
#include "program.h"

namespace ptx {

// A generic address that is not global has its space in the top byte.
constexpr int kSpaceShift = 56;
constexpr uint64_t window_of(Space space) {
  return space == Space::kGlobal ? 0 : uint64_t{static_cast<uint8_t>(space)} << kSpaceShift;
}

inline uint64_t wide_address(const Plane* base, Address address, int lane) {
  return (base[0].lane[lane] | uint64_t{base[1].lane[lane]} << 32) + address.offset;
}

// Where the pattern of TMA and wgmma moves 16 bytes of shared memory, in rows of `row_bytes`.
constexpr uint32_t swizzle(uint32_t address, uint32_t row_bytes) {
  return row_bytes ? address ^ (address >> 7 & (row_bytes / 16 - 1)) << 4 : address;
}

class Memory {
 public:
  using Pointers = std::array<char*, kLanes>;

  Memory(const Program& program, const Job& job);

  // What a block has not written reads as NaN.
  void spoil();

  // `thread` counts within the block. Sizes that are powers of two are their own alignment.
  char* at(Space space, uint64_t address, uint32_t size, uint32_t alignment, int thread);
  char* at(const Plane* base, Address address, int warp, int lane, uint32_t size);
  void locate(const Plane* base, Address address, int warp, Mask lanes, uint32_t size, Pointers&);

  char* shared(uint32_t address, uint32_t size) {
    const bool is_inside = address >= kSharedStart && uint64_t{address} + size <= shared_.size();
    return is_inside ? &shared_[address] : at(Space::kShared, address, size, 1, 0);
  }

  // The accesses by which a block may wait for another block, or let one go on.
  enum Exchange { kPoll, kSignal };
  void note(Exchange what, Address address) { noted_[what] |= address.space != Space::kShared; }
  bool has_note(Exchange what) const { return noted_[what]; }
  bool take_note(Exchange what) { return std::exchange(noted_[what], false); }

 private:
  char* global(uint64_t address, uint32_t size);

  const Job& job_;
  const uint32_t local_bytes_;
  std::vector<char> shared_, local_, parameters_;
  Region recent_ = {};
  bool noted_[2] = {};
};

}  // namespace ptx
