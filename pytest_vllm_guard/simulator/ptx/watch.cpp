#include "watch.h"

#include <algorithm>

namespace ptx {
namespace {

void raise(std::vector<uint32_t>& clock, uint32_t agent, uint32_t time) {
  if (clock.size() <= agent) clock.resize(agent + 1);
  clock[agent] = std::max(clock[agent], time);
}

void join(std::vector<uint32_t>& clock, const std::vector<uint32_t>& other) {
  if (clock.size() < other.size()) clock.resize(other.size());
  for (size_t i = 0; i < other.size(); ++i) clock[i] = std::max(clock[i], other[i]);
}

}  // namespace

Watch::Watch(uint32_t warps) : warps_(warps) {
  while (clocks_.size() < 2 * warps) add_agent();
}

uint32_t Watch::add_agent() {
  const uint32_t agent = clocks_.size();
  raise(clocks_.emplace_back(), agent, 1);
  return agent;
}

uint32_t Watch::issue() {
  issues_.push_back({actor_, *actor_.known});
  fence();
  return issues_.size() - 1;
}

void Watch::finish(uint32_t issue, const void* unit) {
  actor_ = issues_[issue].actor;
  actor_.known = &issues_[issue].known;
  ++acts_;
  if (!unit) return;
  const auto [entry, is_new] = units_.try_emplace(unit);
  if (is_new) entry->second = add_agent();
  actor_.agent = entry->second;
  fence();
}

void Watch::start_product() { actor_.agent = warps_ + actor_.warp; }

void Watch::commit_products() {
  start_product();
  fence();
}

void Watch::await_products(uint32_t groups_left) {
  const uint32_t agent = warps_ + actor_.warp, committed = clocks_[agent][agent] - 1;
  if (committed > groups_left) raise(clocks_[actor_.warp], agent, committed - groups_left);
}

void Watch::arrive(const void* barrier) {
  Clock& gathering = barriers_[barrier].gathering;
  join(gathering, *actor_.known);
  raise(gathering, actor_.agent, now());
  fence();
}

void Watch::complete(const void* barrier) {
  Barrier& clocks = barriers_[barrier];
  clocks.completed = clocks.gathering;
}

void Watch::pass(const void* barrier, uint32_t warp) {
  join(clocks_[warp], barriers_[barrier].completed);
}

void Watch::fence() { ++clocks_[actor_.agent][actor_.agent]; }

void Watch::exchange(Use use) {
  Clock& own = clocks_[actor_.warp];
  if (use != Use::kOrderedWrite) join(own, in_flags_);
  if (!is_write(use)) return;
  if (actor_.instruction->releases) fence();
  --own[actor_.warp];
  join(in_flags_, own);
  ++own[actor_.warp];
  if (use == Use::kOrderedWrite) fence();  // Volatile stores keep their order.
}

}  // namespace ptx
