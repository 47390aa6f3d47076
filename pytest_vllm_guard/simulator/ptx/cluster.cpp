#include "cluster.h"

#include <utility>

namespace ptx {
namespace {

// A try_wait may give up, and code that only peeks goes on from there. Code that loops does not.
constexpr int kFruitlessPolls = 4;

// A cluster makes way for others after so many rounds in which it polled global memory.
constexpr int kPatience = 8;

}  // namespace

uint64_t scrambled(uint64_t seed, uint64_t number) {
  constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;
  for (int round = 0; round < 3; ++round) seed = ((seed ^ seed >> 31) + number + 1) * kOdd;
  return seed >> 16;
}

Cluster::Cluster(const Program& program, const Job& job, bool spoils_registers, Watch* watch)
    : program_(program),
      job_(job),
      watch_(watch),
      shared_(volume(job.cluster) * Memory::shared_stride(program, job)) {
  for (uint32_t rank = 0; rank < volume(job.cluster); ++rank) {
    blocks_.push_back(
        std::make_unique<Scheduler>(program, job, *this, rank, shared_.data(), watch));
    if (spoils_registers) blocks_.back()->spoil_registers();
    blocks_.back()->fill_constants();
  }
}

Position Cluster::first_block_of(uint64_t number) const {
  Position position;
  for (int axis = 0; axis < 3; ++axis) {
    const uint32_t clusters = job_.grid[axis] / job_.cluster[axis];
    position[axis] = number % clusters * job_.cluster[axis];
    number /= clusters;
  }
  return position;
}

void Cluster::start(uint64_t number) {
  turns_.clear();
  for (auto& each : blocks_) {
    each->start(first_block_of(number));
    for (uint32_t warp = 0; warp < warps_in_block(job_); ++warp) {
      turns_.emplace_back(each.get(), warp);
    }
  }
  // Every round has this order, so no warp gets two turns between two of another's.
  for (size_t i = 1; job_.seed && i < turns_.size(); ++i) {
    std::swap(turns_[i], turns_[scrambled(job_.seed + number, i) % (i + 1)]);
  }
}

bool Cluster::resume() {
  const bool is_alone = volume(job_.grid) == size();
  int fruitless_polls = 0, polling_rounds = 0;
  for (bool is_stuck = false;;) {
    const uint64_t steps_before = steps();
    bool any_is_live = false, has_polled = false;
    for (const auto& [block, index] : turns_) {
      Warp& warp = block->warp(index);
      warp.signals = 0;
      block->take_turn(index, is_stuck);
      if (warp.signals) fruitless_polls = 0;
      any_is_live |= warp.live != 0;
    }
    if (!any_is_live) return end(), true;
    is_stuck = !backlog.finish_awaited() && steps() == steps_before;
    if (is_stuck && ++fruitless_polls > kFruitlessPolls) throw deadlock();
    for (auto& each : blocks_) has_polled |= each->end_round(is_alone);
    if (has_polled && ++polling_rounds == kPatience) return false;
  }
}

void Cluster::end() {
  backlog.finish_all();
  // Copies that nothing awaited may have landed before any read.
  for (const auto& [block, index] : turns_) {
    if (watch_) land_all_copies(block->warp(index));
  }
  for (auto& each : blocks_) {
    if (each->memory().tensors.is_in_use()) {
      throw Fault(each->describe_block() + " ends with tensor memory that is still allocated");
    }
  }
}

void Cluster::go_on_after(const Fault& fault) {
  const auto is_faulty = [&](const auto& turn) {
    return int(turn.first->warp(turn.second).number) == fault.warp;
  };
  try {
    if (std::erase_if(turns_, is_faulty)) resume();
  } catch (const Fault& another) {
    go_on_after(another);
  } catch (const Unknown&) {
    // The fault stands.
  }
}

uint64_t Cluster::steps() const {
  uint64_t total = 0;
  for (const auto& each : blocks_) total += each->steps();
  return total;
}

bool Cluster::has_signalled() {
  bool any = false;
  for (auto& each : blocks_) any |= each->memory().take_note(Memory::kSignal);
  return any;
}

Scheduler& Cluster::block(uint32_t rank) {
  if (rank >= size()) throw Fault("the cluster has no block " + std::to_string(rank));
  return *blocks_[rank];
}

void Cluster::settle_barrier() {
  for (const auto& [block, index] : turns_) {
    if (block->warp(index).live & ~block->warp(index).at_cluster_barrier) return;
  }
  if (watch_) watch_->complete(this);
  for (const auto& [block, index] : turns_) {
    Warp& warp = block->warp(index);
    warp.past_cluster_barrier |= std::exchange(warp.at_cluster_barrier, 0);
  }
}

Fault Cluster::deadlock() const {
  std::string text;
  for (const auto& each : blocks_) {
    if (const std::string waits = each->describe_waits(); !waits.empty()) {
      text += (text.empty() ? "deadlock in " : "; in ") + each->describe_block() + ": " + waits;
    }
  }
  return Fault(text);
}

std::string Cluster::describe_warp(uint32_t warp) const {
  const uint32_t warps = warps_in_block(job_);
  return blocks_[warp / warps]->describe_block() + ", warp " + std::to_string(warp % warps);
}

Fault Cluster::located(const Fault& fault, uint32_t warp, const Instruction& instruction) const {
  if (fault.warp >= 0) return fault;
  Fault named(std::string(fault.what()) + ", in " + describe_warp(warp) + ", at " +
              quote(instruction));
  named.warp = warp;
  return named;
}

}  // namespace ptx
