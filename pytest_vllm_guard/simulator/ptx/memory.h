// A block's view of memory. Every access is checked for its bounds and its alignment.
#pragma once

#include <array>
#include <utility>
#include <vector>

#include "executor.h"
#include "program.h"
#include "tensor_memory.h"
#include "watch.h"

namespace ptx {

// A generic address that is not global has its space in the top byte.
constexpr int kSpaceShift = 56;
constexpr uint64_t window_of(Space space) {
  return space == Space::kGlobal ? 0 : uint64_t{static_cast<uint8_t>(space)} << kSpaceShift;
}

// A shared address has its block's rank within the cluster in the top byte, as on a GPU.
constexpr int kRankShift = 24;
constexpr uint32_t rank_of(uint32_t address) { return address >> kRankShift; }
constexpr uint32_t in_block(uint32_t rank, uint32_t address) {
  return rank << kRankShift | address % (1 << kRankShift);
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

  // `cluster_shared` has the shared memory of each of the cluster's blocks, at this stride.
  Memory(const Program& program, const Job& job, uint32_t rank, char* cluster_shared, Watch* watch);
  static size_t shared_stride(const Program& program, const Job& job);

  uint32_t rank() const { return rank_; }

  // What a block has not written reads as NaN.
  void spoil();

  // `thread` counts within the block. Sizes that are powers of two are their own alignment. With a
  // use, an access must lie within a page, and is to be made before the next
  // instruction.
  char* at(Space space, uint64_t address, uint32_t size, uint32_t alignment, int thread, Use use);
  char* at(const Plane* base, Address address, int warp, int lane, uint32_t size, Use use);
  void locate(const Plane* base, Address address, int warp, Mask lanes, uint32_t size, Use use,
              Pointers&);

  // Reads the block's own shared memory, at an address with no rank as in a matrix's descriptor.
  const char* shared(uint32_t address, uint32_t size) {
    const bool is_plain =
        !watch_ && address >= kSharedStart && uint64_t{address} + size <= shared_end_;
    return is_plain ? shared_ + address
                    : at(Space::kShared, in_block(rank_, address), size, 1, 0, Use::kRead);
  }

  // Tells the watch of a write to shared memory that was located earlier, with no use.
  void report_write(char* bytes, uint32_t size);

  // The accesses by which a block may wait for another block, or let one go on.
  enum Exchange { kPoll, kSignal };
  void note(Exchange what, Address address) { noted_[what] |= address.space != Space::kShared; }
  bool has_note(Exchange what) const { return noted_[what]; }
  bool take_note(Exchange what) { return std::exchange(noted_[what], false); }

  TensorMemory tensors;

 private:
  void report(uint64_t place, const char* start, Mask lanes, uint32_t size, Use use, Pointers&);
  char* global(uint64_t address, uint32_t size);

  const Job& job_;
  const uint32_t rank_, blocks_, local_bytes_;
  const size_t shared_end_, shared_stride_;
  char *const cluster_shared_, *const shared_;
  Watch* const watch_;
  std::vector<char> local_, parameters_;
  Region recent_ = {};
  bool noted_[2] = {};
};

}  // namespace ptx
