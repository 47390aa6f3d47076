// Gives a block's warps their turns, and keeps its barriers.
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

using Position = std::array<uint32_t, 3>;

// The means to run one block of each of a launch's clusters, one at a time.
class Scheduler {
 public:
  Scheduler(const Program& program, const Job& job, Cluster& cluster, uint32_t rank,
            char* cluster_shared, Watch* watch);

  void spoil_registers();
  void fill_constants();
  void start(Position first_of_cluster);
  void take_turn(uint32_t warp, bool polls_give_up);

  // Returns whether it polled global memory in this round, as if to wait for another cluster.
  bool end_round(bool is_alone);

  uint64_t steps() const { return steps_; }
  Warp& warp(uint32_t index) { return warps_[index].warp; }
  Memory& memory() { return memory_; }

  std::string describe_block() const;
  std::string describe_waits() const;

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

  Path* choose_path(Progress& progress, uint32_t& meeting_point);
  void follow(Progress& progress, Path& path, uint32_t meeting_point, bool& polls_give_up);
  void arrive(Progress& progress, Path& path, const Instruction& instruction, Mask lanes);
  void announce_count(Warp& warp, const Path& path, const Barrier& barrier) const;
  void settle_barriers();

  const Program& program_;
  const Job& job_;
  Watch* const watch_;
  Memory memory_;
  std::unique_ptr<Plane[]> planes_;
  std::vector<Progress> warps_;
  std::array<Barrier, kBarriers> barriers_;
  uint32_t busy_barriers_;  // A bit for each.
  Position place_in_cluster_, position_;
  uint64_t steps_;
  bool has_polled_;
};

}  // namespace ptx
