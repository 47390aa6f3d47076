// Finds the reads of a cluster that could have had another value: because nothing orders them
// against another agent's write, or because nothing wrote what they read. verdicts.cpp then tries
// those values.
#pragma once

#include <span>
#include <tuple>
#include <vector>

#include "shadow.h"
#include "watch.h"

namespace ptx {

struct Access {
  const Instruction* instruction;
  uint32_t time;
  uint16_t agent, warp;
  ByteMask mask;
  Use use;
};

// Why a read is in doubt. A race has two accesses, in the order in which they ran.
struct Cause {
  Ending kind;
  Access first, second;
  bool is_shared;
};

// It names a read the same in every run of the cluster.
struct Read {
  uint64_t place;
  const Instruction* instruction;
  uint32_t agent, time;
  bool operator==(const Read&) const = default;
};

struct HashOfRead {
  size_t operator()(const Read& read) const {
    return (read.place * 31 + reinterpret_cast<size_t>(read.instruction)) * 8191 +
           read.time * size_t{131} + read.agent;
  }
};

// Knows which volatile reads were repeated, as in a loop that waits for a flag.
class Polls {
 public:
  // Returns whether an earlier act made this read too.
  bool note(Read read, uint64_t act) {
    read.time = 0;
    auto& [first, last] = acts_.try_emplace(read, act, act).first->second;
    return (last = act) != first;
  }

  bool was_repeated(Read read) const {
    read.time = 0;
    const auto found = acts_.find(read);
    return found != acts_.end() && found->second.first != found->second.second;
  }

 private:
  std::unordered_map<Read, std::pair<uint64_t, uint64_t>, HashOfRead> acts_;
};

struct Doubt {
  uint32_t cause;
  ByteMask mask;
  Bytes other;
};

class Conflicts : public Watch {
 public:
  using Watch::Watch;

  char* visit(uint64_t place, char* bytes, uint32_t size, Use use) override;

  // Call this once the cluster has ended, before what follows.
  void conclude();

  const std::vector<Cause>& causes() const { return causes_; }
  const auto& doubts() const { return doubts_; }
  Output output() const;

  // Takes the cluster's own writes out of a copy of this cell.
  void undo(uint64_t place, char* bytes, ByteMask mask) const;

 private:
  struct Cell {
    std::span<Access> accesses;  // Those that a later one may conflict with.
    uint32_t room;
    char* bytes;
    Bytes initial, before;  // Before the first write of each byte, and before the last.
    ByteMask written, unread;
    ByteMask contested;  // Two writes raced for these, because of `contest`.
    uint32_t contest;
  };
  using Page = std::array<Cell, kCellsInPage>;

  // A write to what was read, whose bytes are not yet in memory.
  struct Overwrite {
    Read read;
    uint32_t cause;
    ByteMask mask;
    const Cell* cell;
  };

  void read(uint64_t place, Cell& cell, const Access& access);
  void write(uint64_t place, Cell& cell, const Access& access);
  void settle_overwrites();
  void remember(Cell& cell, const Access& access);
  void look_for_unwritten_words(uint64_t place, const char* bytes, const Access& access);
  bool races(const Access& earlier, const Access& access) const;
  uint32_t cause_of(Ending kind, const Access& first, const Access& second, uint64_t place);
  void doubt(const Read& read, uint32_t cause, ByteMask mask, const char* had, const char* other);

  std::pmr::monotonic_buffer_resource arena_;  // Freeing each piece would take as long as the rest.
  Pages<Page> cells_{arena_};
  std::vector<Cause> causes_;
  std::map<std::tuple<Ending, const Instruction*, const Instruction*>, uint32_t> cause_numbers_;
  std::pmr::unordered_multimap<Read, Doubt, HashOfRead> doubts_{&arena_};
  Polls polls_;
  std::vector<Overwrite> overwrites_;
  uint64_t overwritten_in_ = 0;
};

}  // namespace ptx
