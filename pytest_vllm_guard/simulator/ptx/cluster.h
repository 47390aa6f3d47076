// Runs the warps of a cluster's blocks in turns, until all have ended or none can go on. A launch
// with no clusters has clusters of one block.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backlog.h"
#include "errors.h"
#include "scheduler.h"

namespace ptx {

inline uint64_t volume(const unsigned (&sizes)[3]) {
  return uint64_t{sizes[0]} * sizes[1] * sizes[2];
}

inline uint32_t warps_in_block(const Job& job) { return (volume(job.block) + kLanes - 1) / kLanes; }

// Gives numbers that look unrelated for different arguments.
uint64_t scrambled(uint64_t seed, uint64_t number);

class Cluster {
 public:
  // A spoiled register gives NaN if it is read before it is written.
  Cluster(const Program& program, const Job& job, bool spoils_registers, Watch* watch = nullptr);

  void start(uint64_t number);

  // Returns whether it has ended. If not, it seems to wait for another cluster. Throws a Fault that
  // names the block and the instruction, or an Unknown.
  bool resume();

  // Runs the other warps as far as they can go. One may yet write what the faulty one had read.
  void go_on_after(const Fault& fault);

  uint64_t steps() const;

  // Whether it has written what another cluster may be waiting for, since the last call.
  bool has_signalled();

  Fault deadlock() const;
  Fault located(const Fault& fault, uint32_t warp, const Instruction& instruction) const;
  std::string quote(const Instruction& instruction) const {
    return ptx::quote(program_, job_.module, instruction);
  }
  // As in "block (1, 0, 0), warp 3".
  std::string describe_warp(uint32_t warp) const;

  uint32_t warps() const { return size() * warps_in_block(job_); }
  uint32_t size() const { return blocks_.size(); }
  Scheduler& block(uint32_t rank);
  Position first_block_of(uint64_t number) const;

  // Lets the lanes that wait at the cluster's barrier go on, if all that live have come.
  void settle_barrier();

  // Cancels the start of another cluster, whose work this one is to do, and returns its number.
  std::function<std::optional<uint64_t>()> take_over;
  Backlog backlog;

 private:
  void end();

  const Program& program_;
  const Job& job_;
  Watch* const watch_;
  std::vector<char> shared_;
  std::vector<std::unique_ptr<Scheduler>> blocks_;
  std::vector<std::pair<Scheduler*, uint32_t>> turns_;  // A block, and a warp of it.
};

}  // namespace ptx
