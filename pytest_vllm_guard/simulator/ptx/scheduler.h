// Runs a block's warps in turns, until all have ended or none can go on.
#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "errors.h"
#include "executor.h"
#include "warp.h"

namespace ptx {

constexpr uint32_t kNamedBarriers = 16;
constexpr uint32_t kWarpsInGroup = 4;

// The means to run a launch's blocks, one at a time.
class Scheduler {
 public:
  // A spoiled register gives NaN if it is read before it is written.
  Scheduler(const Program& program, const Job& job, bool spoils_registers);

  void start(uint64_t number);

  // Returns whether the block has ended. If not, it seems to wait for another block. Throws a
  // Fault that names the block and the instruction, or an Unknown.
  bool resume();

  uint64_t steps() const { return steps_; }

  // Whether it has written what another block may be waiting for, since the last call.
  bool has_signalled() { return memory_.take_note(Memory::kSignal); }

  Fault deadlock() const;

 private:
  static constexpr uint32_t kBarriers = kNamedBarriers + kLanes / kWarpsInGroup;
  static constexpr uint32_t kNoBarrier = ~0u;

  // Lanes of one warp that are at the same instruction.
  struct Path {
    uint32_t next;
    Mask lanes;
    uint32_t barrier = kNoBarrier;
    bool only_arrives = false;
    bool has_yielded = false;  // For the rest of this turn.
  };

  struct Progress {
    Warp warp;
    std::vector<Path> paths;
    std::array<Mask, kBarriers> at_barrier;
    bool keeps_abreast;  // Its next turn is short.
  };

  struct Barrier {
    uint32_t arrived = 0, expected = 0;  // In threads. It expects 0 when it waits for all.
    uint32_t ayes = 0;
    bool has_a_no = false;
  };

  void take_turn(Progress& progress, bool polls_give_up);
  Path* choose_path(Progress& progress, uint32_t& meeting_point);
  void follow(Progress& progress, Path& path, uint32_t meeting_point, bool& polls_give_up);
  void arrive(Progress& progress, Path& path, const Instruction& instruction, Mask lanes);
  void announce_count(Warp& warp, const Path& path, const Barrier& barrier) const;
  void settle_barriers();
  std::string describe(uint32_t instruction) const;
  std::string describe_block() const;
  std::string describe_waits() const;

  const Program& program_;
  const Job& job_;
  Memory memory_;
  std::unique_ptr<Plane[]> planes_;
  std::vector<Progress> warps_;
  std::array<Barrier, kBarriers> barriers_;
  uint32_t busy_barriers_;  // A bit for each.
  uint32_t position_[3];
  uint64_t steps_;
  bool has_polled_;
};

}  // namespace ptx
