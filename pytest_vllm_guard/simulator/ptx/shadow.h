// Keeps a value for each 16 bytes of the memory that a cluster touches.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <map>
#include <memory_resource>
#include <unordered_map>

#include "memory.h"

namespace ptx {

constexpr uint32_t kCellBytes = 16, kCellsInPage = kPageBytes / kCellBytes;

using Bytes = std::array<char, kCellBytes>;
using ByteMask = uint16_t;
constexpr ByteMask kAllBytes = 0xffff;

inline bool is_shared(uint64_t place) { return place >= window_of(Space::kShared); }

// Touches no byte outside the mask, which may lie outside the allocation.
inline void copy_bytes(char* to, const char* from, ByteMask mask) {
  if (mask == kAllBytes) {
    std::memcpy(to, from, kCellBytes);
    return;
  }
  for (uint32_t rest = mask; rest; rest &= rest - 1) {
    to[__builtin_ctz(rest)] = from[__builtin_ctz(rest)];
  }
}

// Gives the place of each cell of an access, its offset from the access, and the bytes in use.
template <typename Visit>
void for_each_cell(uint64_t place, uint32_t size, Visit visit) {
  for (int64_t offset = -int64_t(place % kCellBytes); offset < size; offset += kCellBytes) {
    const uint32_t first = std::max<int64_t>(-offset, 0);
    const uint32_t end = std::min<int64_t>(size - offset, kCellBytes);
    visit(place + offset, offset, ByteMask((1u << end) - (1u << first)));
  }
}

template <typename Page>
class Pages {
 public:
  explicit Pages(std::pmr::memory_resource& arena) : pages_(&arena) {}

  Page& at(uint64_t place) {
    const uint64_t number = place / kPageBytes;
    auto& [recent_number, recent] = recent_[number % recent_.size()];
    if (!recent || recent_number != number) recent = &pages_[recent_number = number];
    return *recent;
  }

  const Page* find(uint64_t place) const {
    const auto found = pages_.find(place / kPageBytes);
    return found == pages_.end() ? nullptr : &found->second;
  }

  template <typename Visit>
  void for_each_cell(Visit visit) const {
    for (const auto& [number, page] : pages_) {
      for (uint32_t i = 0; i < kCellsInPage; ++i)
        visit(number * kPageBytes + i * kCellBytes, page, i);
    }
  }

 private:
  std::pmr::unordered_map<uint64_t, Page> pages_;
  std::array<std::pair<uint64_t, Page*>, 1024> recent_ = {};
};

inline uint32_t cell_in_page(uint64_t place) { return place % kPageBytes / kCellBytes; }

// What a cluster leaves in global memory. What it has read back was its scratch space.
class Output {
 public:
  void add(uint64_t place, const char* initial, const char* last, ByteMask written,
           ByteMask unread) {
    if (!written) return;
    Cell& cell = cells_[place] = {written, unread, {}, {}};
    copy_bytes(cell.initial.data(), initial, written);
    copy_bytes(cell.last.data(), last, written);
  }

  bool operator==(const Output& other) const {
    return is_kept_in(other) && other.is_kept_in(*this);
  }

 private:
  struct Cell {
    ByteMask written, unread;
    Bytes initial, last;
  };

  // A store of the value that is already there may be left out.
  bool is_kept_in(const Output& other) const {
    return std::all_of(cells_.begin(), cells_.end(), [&](const auto& each) {
      const auto& [place, cell] = each;
      Bytes theirs = cell.initial;
      if (const auto found = other.cells_.find(place); found != other.cells_.end()) {
        copy_bytes(theirs.data(), found->second.last.data(), found->second.written);
      }
      Bytes own = theirs;
      copy_bytes(own.data(), cell.last.data(), cell.unread);
      return own == theirs;
    });
  }

  std::map<uint64_t, Cell> cells_;
};

}  // namespace ptx
