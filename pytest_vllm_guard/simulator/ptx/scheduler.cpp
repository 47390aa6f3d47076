#include "scheduler.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "cluster.h"
#include "errors.h"

namespace ptx {
namespace {

using std::to_string;

// A loop yields after so many steps, in case it spins on what another warp is to write.
constexpr uint64_t kTimeSlice = 1 << 16, kSliceAfterPoll = 1 << 10;

// A block that has polled global memory, as for a ticket, passes the result on through a barrier.
// Each warp then goes so far before any goes on. XQA reuses that shared memory with no second
// barrier, but only after a load from global memory, for which a GPU's other warps do not wait.
constexpr uint32_t kStepsAbreast = 16;

}  // namespace

Scheduler::Scheduler(const Program& program, const Job& job, Cluster& cluster, uint32_t rank,
                     char* cluster_shared, Watch* watch)
    : program_(program),
      job_(job),
      watch_(watch),
      memory_(program, job, rank, cluster_shared, watch) {
  warps_.resize(warps_in_block(job));
  planes_.reset(new Plane[warps_.size() * program.planes]);
  for (uint32_t index = 0; index < warps_.size(); ++index) {
    Warp& warp = warps_[index].warp;
    warp.planes = &planes_[index * program.planes];
    warp.memory = &memory_;
    warp.cluster = &cluster;
    warp.watch = watch;
    warp.index = index;
    warp.number = rank * warps_.size() + index;
  }
  for (int axis = 0; axis < 3; rank /= job.cluster[axis++]) {
    place_in_cluster_[axis] = rank % job.cluster[axis];
  }
}

void Scheduler::spoil_registers() {
  std::fill_n(planes_.get(), warps_.size() * program_.planes, filled_with(~0u));
}

void Scheduler::fill_constants() {
  for (uint32_t index = 0; index < warps_.size(); ++index) {
    Warp& warp = warps_[index].warp;
    for (const auto& [plane, address] : program_.shared_addresses) {
      warp.planes[plane] = filled_with(in_block(memory_.rank(), address));
    }
    for (const auto& [plane, value] : program_.constants) warp.planes[plane] = filled_with(value);
    for (uint32_t lane = 0; lane < kLanes; ++lane) {
      warp.planes[kLaneIndex].lane[lane] = lane;
      const Mask own = 1u << lane, lower = own - 1;
      const Mask masks[] = {lower, lower | own, ~(lower | own), ~lower, own};
      for (size_t i = 0; i < std::size(masks); ++i)
        warp.planes[kLowerLanes + i].lane[lane] = masks[i];
      for (uint32_t axis = 0, rest = index * kLanes + lane; axis < 3; rest /= job_.block[axis++]) {
        warp.planes[kThreadIndex + axis].lane[lane] = rest % job_.block[axis];
      }
    }
    for (int axis = 0; axis < 3; ++axis) {
      warp.planes[kBlockSize + axis] = filled_with(job_.block[axis]);
      warp.planes[kGridSize + axis] = filled_with(job_.grid[axis]);
      warp.planes[kPlaceInCluster + axis] = filled_with(place_in_cluster_[axis]);
      warp.planes[kClusterSize + axis] = filled_with(job_.cluster[axis]);
      warp.planes[kClusterGrid + axis] = filled_with(job_.grid[axis] / job_.cluster[axis]);
    }
    warp.planes[kRankInCluster] = filled_with(memory_.rank());
    warp.planes[kBlocksInCluster] = filled_with(volume(job_.cluster));
    warp.planes[kGridWorkspaceHigh] = filled_with(job_.is_cooperative ? kGridWorkspace >> 32 : 0);
    warp.planes[kWarpIndex] = filled_with(index);
    warp.planes[kGridWorkspaceLow] = filled_with(0);
    warp.planes[kWarpgroupBarrier] = filled_with(kNamedBarriers + index / kWarpsInGroup);
  }
}

void Scheduler::start(Position first_of_cluster) {
  for (int axis = 0; axis < 3; ++axis)
    position_[axis] = first_of_cluster[axis] + place_in_cluster_[axis];
  memory_.spoil();
  barriers_ = {};
  busy_barriers_ = 0;
  steps_ = 0;
  has_polled_ = false;
  memory_.take_note(Memory::kPoll);
  int threads_left = volume(job_.block);
  for (auto& [warp, paths, at_barrier, keeps_abreast] : warps_) {
    warp.live = kAllLanes >> std::max(0, kLanes - threads_left);
    threads_left -= kLanes;
    warp.copies.clear();
    std::fill_n(warp.committed_groups, kLanes, 0);
    std::fill_n(warp.committed_stores, kLanes, 0);
    warp.copies_issued = warp.at_cluster_barrier = warp.past_cluster_barrier = 0;
    for (int axis = 0; axis < 3; ++axis) {
      warp.planes[kBlockIndex + axis] = filled_with(position_[axis]);
      warp.planes[kClusterIndex + axis] = filled_with(position_[axis] / job_.cluster[axis]);
    }
    paths = {{0, warp.live}};
    at_barrier = {};
    keeps_abreast = false;
  }
}

bool Scheduler::end_round(bool is_alone) {
  has_polled_ |= memory_.has_note(Memory::kPoll);
  return !is_alone && memory_.take_note(Memory::kPoll);
}

void Scheduler::take_turn(uint32_t warp, bool polls_give_up) {
  Progress& progress = warps_[warp];
  for (Path& path : progress.paths) path.has_yielded = false;
  uint32_t meeting_point;
  while (Path* path = choose_path(progress, meeting_point)) {
    const bool is_in_step = job_.seed == kInStep;
    const bool is_short = std::exchange(progress.keeps_abreast, false) || is_in_step;
    const uint64_t before = steps_;
    if (is_short)
      meeting_point = std::min(meeting_point, path->next + (is_in_step ? 1 : kStepsAbreast));
    follow(progress, *path, meeting_point, polls_give_up);
    if (is_short && steps_ != before) return;
  }
}

// The path that is furthest behind goes first, up to the next one, so that lanes come together.
Scheduler::Path* Scheduler::choose_path(Progress& progress, uint32_t& meeting_point) {
  auto& paths = progress.paths;
  for (auto one = paths.begin(); one != paths.end(); ++one) {
    for (auto other = one + 1; other != paths.end(); ++other) {
      if (one->next != other->next || one->barrier != other->barrier || !other->lanes) continue;
      one->lanes |= std::exchange(other->lanes, 0);
      one->has_yielded = false;
    }
  }
  std::erase_if(paths, [](const Path& path) { return !path.lanes; });
  Path* chosen = nullptr;
  for (Path& path : paths) {
    const bool can_run = path.barrier == kNoBarrier && !path.has_yielded;
    if (can_run && (!chosen || path.next < chosen->next)) chosen = &path;
  }
  meeting_point = program_.instructions.size();
  for (const Path& path : paths) {
    if (chosen && path.next > chosen->next) meeting_point = std::min(meeting_point, path.next);
  }
  return chosen;
}

void Scheduler::follow(Progress& progress, Path& path, uint32_t meeting_point,
                       bool& polls_give_up) {
  Warp& warp = progress.warp;
  const Instruction* const first = program_.instructions.data();
  const Instruction* const last = first + meeting_point;
  const Instruction* at = first + path.next;
  const Mask present = path.lanes;
  Watch* const watch = watch_;
  uint64_t steps = 0;
  // The lanes that are left behind stay at `stays`. `path` is not valid afterwards.
  const auto split_off = [&](Mask lanes, uint32_t stays) {
    path.lanes = lanes;
    if (lanes != present) progress.paths.push_back({stays, present & ~lanes});
  };
  const auto stop_at = [&](const Instruction* next, bool yields) {
    path.next = next - first;
    path.has_yielded = yields;
    steps_ += steps;
  };
  try {
    for (; at < last; ++at, ++steps) {
      Mask lanes = present;
      if (at->when != Instruction::kAlways) {
        const Mask passing = lanes_where(warp.planes[at->guard]);
        lanes &= at->when == Instruction::kIfTrue ? passing : ~passing;
        if (!lanes) continue;
      }
      if (watch) [[unlikely]]
        watch->step(warp.number, *at);
      if (at->flow == Flow::kNext) [[likely]] {
        at->run(warp, *at, lanes);
        continue;
      }
      const uint32_t following = at - first + 1;
      switch (at->flow) {
        case Flow::kCollective:
          if (warp.operand(*at, 0).lane[first_of(lanes)] & warp.live & ~present) {
            return stop_at(at, true);
          }
          at->run(warp, *at, lanes);
          break;
        case Flow::kPoll:
        case Flow::kWait:
          at->run(warp, *at, lanes);
          if (!(lanes & ~lanes_where(warp.operand(*at, 0)))) break;
          if (at->flow == Flow::kPoll && std::exchange(polls_give_up, false)) break;
          return stop_at(at, true);
        case Flow::kBranch: {
          const uint64_t slice = memory_.has_note(Memory::kPoll) ? kSliceAfterPoll : kTimeSlice;
          if (steps_ + steps > job_.most_steps) {
            throw Fault("endless loop: no end after " + to_string(job_.most_steps) + " steps");
          }
          if (lanes == warp.live && steps < slice && job_.seed != kInStep) {
            at = first + at->detail - 1;
            break;
          }
          ++steps;
          stop_at(first + at->detail,
                  steps > slice || (lanes == present && at->detail < following));
          return split_off(lanes, following);
        }
        case Flow::kExit:
          ++steps, ++warp.signals;
          stop_at(at + 1, false);
          path.lanes &= ~lanes;
          warp.live &= ~lanes;
          if (watch) {  // To leave is to arrive at the barriers that wait for all.
            watch->arrive(this);
            watch->complete(this);
            watch->arrive(warp.cluster);
          }
          return settle_barriers();
        case Flow::kBarrier:
        case Flow::kArrival:
          ++steps, ++warp.signals;
          // A GPU's warps keep abreast. FA3 counts on it: each arrives, and then syncs on that
          // barrier.
          stop_at(at + 1, at->flow == Flow::kArrival);
          if (at->run) at->run(warp, *at, lanes);
          arrive(progress, path, *at, lanes);
          split_off(lanes, following);
          return settle_barriers();
        default:
          throw Unknown(program_.unknowns[at->detail]);
      }
    }
    stop_at(at, false);
  } catch (const Fault& fault) {
    throw warp.cluster->located(fault, warp.number, *at);
  }
}

void Scheduler::arrive(Progress& progress, Path& path, const Instruction& instruction, Mask lanes) {
  const uint32_t number = progress.warp.operand(instruction, 0).lane[first_of(lanes)];
  if (number >= kNamedBarriers && instruction.operands[0] != kWarpgroupBarrier) {
    throw Fault("there is no barrier " + to_string(number));
  }
  path.barrier = number;
  path.only_arrives = instruction.flow == Flow::kArrival;
  progress.at_barrier[number] |= lanes;
  barriers_[number].expected = progress.warp.operand(instruction, 1).lane[first_of(lanes)];
  busy_barriers_ |= 1u << number;
  if (watch_) watch_->arrive(&barriers_[number]);
  if (instruction.detail == kNoCount) return;
  const Mask ayes = lanes & lanes_where(progress.warp.operand(instruction, 3));
  barriers_[number].ayes += std::popcount(ayes);
  barriers_[number].has_a_no |= ayes != lanes;
}

void Scheduler::announce_count(Warp& warp, const Path& path, const Barrier& barrier) const {
  const Instruction& instruction = program_.instructions[path.next - 1];
  if (instruction.detail == kNoCount) return;
  const uint32_t answers[] = {barrier.ayes, !barrier.has_a_no, barrier.ayes != 0};
  assign(warp.operand(instruction, 2), filled_with(answers[instruction.detail - 1]), path.lanes);
}

// A barrier counts whole warps, each once all of its lanes that live have come.
void Scheduler::settle_barriers() {
  for (uint32_t number : Lanes{busy_barriers_}) {
    Barrier& barrier = barriers_[number];
    uint32_t live_threads = 0;
    bool is_awaited = false;
    const auto release = [&](Progress& progress, bool all) {
      for (Path& path : progress.paths) {
        if (path.barrier != number || !(all || path.only_arrives)) continue;
        path.barrier = kNoBarrier;
        progress.keeps_abreast = all && (has_polled_ || memory_.has_note(Memory::kPoll));
        announce_count(progress.warp, path, barrier);
        if (!watch_ || !all) continue;
        watch_->pass(&barrier, progress.warp.number);
        if (!barrier.expected) watch_->pass(this, progress.warp.number);
      }
    };
    for (Progress& progress : warps_) {
      if (!progress.warp.live) continue;
      live_threads += kLanes;
      if (progress.at_barrier[number] == progress.warp.live) {
        progress.at_barrier[number] = 0;
        barrier.arrived += kLanes;
        release(progress, false);
      }
      is_awaited |= progress.at_barrier[number] != 0;
    }
    if (barrier.arrived < (barrier.expected ? barrier.expected : live_threads)) continue;
    barrier.arrived = 0;
    if (watch_) watch_->complete(&barrier);
    if (!is_awaited) busy_barriers_ &= ~(1u << number);
    for (Progress& progress : warps_) {
      if (!progress.at_barrier[number]) release(progress, true);
    }
    barrier.ayes = barrier.has_a_no = 0;
  }
}

std::string Scheduler::describe_block() const {
  return "block (" + to_string(position_[0]) + ", " + to_string(position_[1]) + ", " +
         to_string(position_[2]) + ")";
}

std::string Scheduler::describe_waits() const {
  std::vector<std::pair<uint32_t, std::string>> warps_at;
  for (const Progress& progress : warps_) {
    for (const Path& path : progress.paths) {
      if (!path.lanes) continue;
      const uint32_t at = path.next - (path.barrier != kNoBarrier);
      auto entry = std::find_if(warps_at.begin(), warps_at.end(),
                                [&](const auto& each) { return each.first == at; });
      if (entry == warps_at.end()) {
        warps_at.emplace_back(at, to_string(progress.warp.index));
      } else {
        entry->second += ", " + to_string(progress.warp.index);
      }
    }
  }
  std::string text;
  for (const auto& [at, warps] : warps_at) {
    text += (text.empty() ? "warp " : "; warp ") + warps + " at " +
            quote(program_, job_.module, program_.instructions[at]);
  }
  return text;
}

}  // namespace ptx
