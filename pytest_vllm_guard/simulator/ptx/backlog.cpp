#include "backlog.h"

#include <algorithm>

#include "cluster.h"
#include "errors.h"

namespace ptx {

void Backlog::add(Warp& warp, const Instruction& instruction, Task task) {
  entries_.push_back({std::move(task), &warp, &instruction, warp.watch ? warp.watch->issue() : 0});
}

void Backlog::add_store(Warp& warp, const Instruction& instruction, int lane,
                        std::function<void()> work) {
  add(warp, instruction, {std::move(work)});
  entries_.back().store_of = 1u << lane;
  entries_.back().group = warp.committed_stores[lane];
}

void Backlog::finish_stores(Warp& warp, Mask lanes, uint32_t groups_left) {
  for (auto at = entries_.begin(); at != entries_.end();) {
    const bool is_due = at->warp == &warp && at->store_of & lanes &&
                        warp.committed_stores[first_of(at->store_of)] - at->group > groups_left;
    at = is_due ? finish(at) : std::next(at);
  }
}

void Backlog::await(Mbarrier& barrier) {
  if (!entries_.empty()) awaited_.emplace_back(&barrier, barrier.phase());
}

bool Backlog::finish_awaited() {
  bool any = false;
  for (const auto& [barrier, phase] : awaited_) {
    if (barrier->phase() == phase) any |= finish_phase(*barrier);
  }
  awaited_.clear();
  return any;
}

bool Backlog::finish_phase(Mbarrier& barrier) {
  const size_t before = entries_.size();
  for (const uint32_t phase = barrier.phase(); barrier.phase() == phase;) {
    const auto due = std::find_if(entries_.begin(), entries_.end(),
                                  [&](const Entry& each) { return each.task.barrier == &barrier; });
    if (due == entries_.end()) break;
    for (auto at = entries_.begin(); due->task.queue && at != due;) {
      at = at->task.queue == due->task.queue ? finish(at) : std::next(at);
    }
    finish(due);
  }
  return entries_.size() != before;
}

bool Backlog::finish_all() {
  const bool any = !entries_.empty();
  while (!entries_.empty()) finish(entries_.begin());
  awaited_.clear();
  return any;
}

Backlog::Position Backlog::finish(Position entry) {
  Warp& warp = *entry->warp;
  const auto& [work, queue, barrier, arrivals, bytes] = entry->task;
  if (warp.watch) warp.watch->finish(entry->issue, queue ? queue : barrier);
  try {
    if (work) work();
    if (barrier) barrier->count(warp, arrivals, bytes);
  } catch (const Fault& fault) {
    throw warp.cluster->located(fault, warp.number, *entry->instruction);
  }
  return entries_.erase(entry);
}

}  // namespace ptx
