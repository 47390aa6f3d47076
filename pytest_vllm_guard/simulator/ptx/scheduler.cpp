#include "scheduler.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "errors.h"

namespace ptx {
namespace {

using std::to_string;

// A loop yields after so many steps, in case it spins on what another warp is to write.
constexpr uint64_t kTimeSlice = 1 << 16, kSliceAfterPoll = 1 << 10;

// A try_wait may give up, and code that only peeks goes on from there. Code that loops does not.
constexpr int kFruitlessPolls = 4;

// A block makes way for others after so many rounds in which it polled global memory.
constexpr int kPatience = 8;

// A block that has polled global memory, as for a ticket, passes the result on through a barrier.
// Each warp then goes so far before any goes on. XQA reuses that shared memory with no second
// barrier, but only after a load from global memory, for which a GPU's other warps do not wait.
constexpr uint32_t kStepsAbreast = 16;

constexpr size_t kLongestQuote = 100;

}  // namespace

Scheduler::Scheduler(const Program& program, const Job& job, bool spoils_registers)
    : program_(program), job_(job), memory_(program, job) {
  const uint32_t threads = job.block[0] * job.block[1] * job.block[2];
  warps_.resize((threads + kLanes - 1) / kLanes);
  const size_t planes = warps_.size() * program.planes;
  planes_.reset(new Plane[planes]);
  if (spoils_registers) std::fill_n(planes_.get(), planes, filled_with(~0u));
  for (uint32_t index = 0; index < warps_.size(); ++index) {
    Warp& warp = warps_[index].warp;
    warp.planes = &planes_[index * program.planes];
    warp.memory = &memory_;
    warp.index = index;
    for (const auto& [plane, value] : program.constants) warp.planes[plane] = filled_with(value);
    for (uint32_t lane = 0; lane < kLanes; ++lane) {
      warp.planes[kLaneIndex].lane[lane] = lane;
      const Mask own = 1u << lane, lower = own - 1;
      const Mask masks[] = {lower, lower | own, ~(lower | own), ~lower, own};
      for (size_t i = 0; i < std::size(masks); ++i)
        warp.planes[kLowerLanes + i].lane[lane] = masks[i];
      for (uint32_t axis = 0, rest = index * kLanes + lane; axis < 3; rest /= job.block[axis++]) {
        warp.planes[kThreadIndex + axis].lane[lane] = rest % job.block[axis];
      }
    }
    for (int axis = 0; axis < 3; ++axis) {
      warp.planes[kBlockSize + axis] = filled_with(job.block[axis]);
      warp.planes[kGridSize + axis] = filled_with(job.grid[axis]);
    }
    warp.planes[kGridWorkspaceHigh] = filled_with(job.is_cooperative ? kGridWorkspace >> 32 : 0);
    warp.planes[kWarpIndex] = filled_with(index);
    warp.planes[kGridWorkspaceLow] = filled_with(0);
    warp.planes[kWarpgroupBarrier] = filled_with(kNamedBarriers + index / kWarpsInGroup);
  }
}

void Scheduler::start(uint64_t number) {
  for (int axis = 0; axis < 3; number /= job_.grid[axis++])
    position_[axis] = number % job_.grid[axis];
  memory_.spoil();
  barriers_ = {};
  busy_barriers_ = 0;
  steps_ = 0;
  has_polled_ = false;
  memory_.take_note(Memory::kPoll);
  int threads_left = job_.block[0] * job_.block[1] * job_.block[2];
  for (auto& [warp, paths, at_barrier, keeps_abreast] : warps_) {
    warp.live = kAllLanes >> std::max(0, kLanes - threads_left);
    threads_left -= kLanes;
    warp.copies.clear();
    std::fill_n(warp.committed_groups, kLanes, 0);
    for (int axis = 0; axis < 3; ++axis)
      warp.planes[kBlockIndex + axis] = filled_with(position_[axis]);
    paths = {{0, warp.live}};
    at_barrier = {};
    keeps_abreast = false;
  }
}

bool Scheduler::resume() {
  const bool is_alone = (job_.grid[0] | job_.grid[1] | job_.grid[2]) == 1;
  int fruitless_polls = 0, polling_rounds = 0;
  for (bool is_stuck = false;;) {
    const uint64_t steps_before = steps_;
    bool any_is_live = false;
    for (Progress& progress : warps_) {
      progress.warp.signals = 0;
      take_turn(progress, is_stuck);
      if (progress.warp.signals) fruitless_polls = 0;
      any_is_live |= progress.warp.live != 0;
    }
    if (!any_is_live) return true;
    is_stuck = steps_ == steps_before;
    if (is_stuck && ++fruitless_polls > kFruitlessPolls) throw deadlock();
    has_polled_ |= memory_.has_note(Memory::kPoll);
    if (!is_alone && memory_.take_note(Memory::kPoll) && ++polling_rounds == kPatience) {
      return false;
    }
  }
}

Fault Scheduler::deadlock() const {
  return Fault("deadlock in " + describe_block() + ": " + describe_waits());
}

void Scheduler::take_turn(Progress& progress, bool polls_give_up) {
  for (Path& path : progress.paths) path.has_yielded = false;
  uint32_t meeting_point;
  while (Path* path = choose_path(progress, meeting_point)) {
    const bool is_short = std::exchange(progress.keeps_abreast, false);
    if (is_short) meeting_point = std::min(meeting_point, path->next + kStepsAbreast);
    follow(progress, *path, meeting_point, polls_give_up);
    if (is_short) return;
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
          at->run(warp, *at, lanes);
          if (lanes & ~lanes_where(warp.operand(*at, 0)) && !std::exchange(polls_give_up, false)) {
            return stop_at(at, true);
          }
          break;
        case Flow::kBranch: {
          const uint64_t slice = memory_.has_note(Memory::kPoll) ? kSliceAfterPoll : kTimeSlice;
          if (steps_ + steps > job_.most_steps) {
            throw Fault("endless loop: no end after " + to_string(job_.most_steps) + " steps");
          }
          if (lanes == warp.live && steps < slice) {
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
          return settle_barriers();
        case Flow::kBarrier:
        case Flow::kArrival:
          ++steps, ++warp.signals;
          // A GPU's warps keep abreast. FA3 counts on it: each arrives, and then syncs on that
          // barrier.
          stop_at(at + 1, at->flow == Flow::kArrival);
          arrive(progress, path, *at, lanes);
          split_off(lanes, following);
          return settle_barriers();
        default:
          throw Unknown(program_.unknowns[at->detail]);
      }
    }
    stop_at(at, false);
  } catch (const Fault& fault) {
    throw Fault(std::string(fault.what()) + ", in " + describe_block() + ", warp " +
                to_string(warp.index) + ", at " + describe(at - first));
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
    if (!is_awaited) busy_barriers_ &= ~(1u << number);
    for (Progress& progress : warps_) {
      if (!progress.at_barrier[number]) release(progress, true);
    }
    barrier.ayes = barrier.has_a_no = 0;
  }
}

std::string Scheduler::describe(uint32_t instruction) const {
  std::string text;
  for (Text word : split(program_.texts[instruction], " \t\n")) (text += word) += ' ';
  return "`" + text.substr(0, std::min(text.size() - 1, kLongestQuote)) + "`";
}

std::string Scheduler::describe_block() const {
  return "block (" + to_string(position_[0]) + ", " + to_string(position_[1]) + ", " +
         to_string(position_[2]) + ")";
}

std::string Scheduler::describe_waits() const {
  std::vector<std::pair<uint32_t, std::string>> warps_at;
  for (const Progress& progress : warps_) {
    for (const Path& path : progress.paths) {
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
    text += (text.empty() ? "warp " : "; warp ") + warps + " at " + describe(at);
  }
  return text;
}

}  // namespace ptx
