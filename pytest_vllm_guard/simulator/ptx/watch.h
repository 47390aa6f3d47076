// Sees every access of a cluster that is watched for races, and keeps vector clocks, which say
// what comes before what in every order that the warps could take. An agent is a warp, or a unit
// that works in the background. A warp's lanes count as one.
#pragma once

#include <deque>
#include <map>
#include <vector>

#include "program.h"

namespace ptx {

// No access that a watch sees crosses a multiple of this.
constexpr uint32_t kPageBytes = 256;

// Ordered accesses are atomics and volatile stores, and never race with one another.
enum class Use : uint8_t {
  kNone,  // Only its bounds are checked.
  kPeek,  // A read of what no thread writes meanwhile.
  kRead,
  kVolatileRead,  // It is like any other, unless it is repeated in a wait for a flag.
  kOrderedRead,
  kWrite,
  kOrderedWrite,
  kModify,
};

constexpr bool is_write(Use use) { return use >= Use::kWrite; }
constexpr bool is_ordered(Use use) { return use == Use::kOrderedRead || use >= Use::kOrderedWrite; }

class Watch {
 public:
  explicit Watch(uint32_t warps);
  virtual ~Watch() = default;

  // `place` is the generic address. Returns where the access is to find its bytes.
  virtual char* visit(uint64_t place, char* bytes, uint32_t size, Use use) = 0;

  // The warp, counted within its cluster, is the actor from here on.
  void step(uint32_t warp, const Instruction& instruction) {
    actor_ = {warp, warp, &instruction, &clocks_[warp]};
    ++acts_;
  }

  // Work that ends later comes after only what its warp knew when it was issued.
  uint32_t issue();
  // That work is the actor from here on. With no unit, it ends within a wait of its own warp.
  void finish(uint32_t issue, const void* unit);

  // wgmma reads shared memory until its group has been awaited.
  void start_product();
  void commit_products();
  void await_products(uint32_t groups_left);

  // What the actor has done comes before whatever follows the barrier's completion.
  void arrive(const void* barrier);
  void complete(const void* barrier);
  void pass(const void* barrier, uint32_t warp);

  // A flag in memory passes on what came before its writer's last fence.
  void fence();
  void exchange(Use use);

 protected:
  using Clock = std::vector<uint32_t>;

  struct Actor {
    uint32_t agent, warp;
    const Instruction* instruction;
    const Clock* known;
  };

  const Actor& actor() const { return actor_; }
  uint64_t acts() const { return acts_; }
  uint32_t now() const { return clocks_[actor_.agent][actor_.agent]; }
  bool has_seen(uint32_t agent, uint32_t time) const {
    return agent < actor_.known->size() && time <= (*actor_.known)[agent];
  }

 private:
  struct Issue {
    Actor actor;
    Clock known;
  };

  struct Barrier {
    Clock gathering, completed;
  };

  uint32_t add_agent();

  const uint32_t warps_;
  std::deque<Clock> clocks_;  // The warps', then those of their products, then the other units'.
  std::deque<Issue> issues_;
  std::map<const void*, uint32_t> units_;
  std::map<const void*, Barrier> barriers_;
  Clock in_flags_;
  Actor actor_ = {};
  uint64_t acts_ = 0;
};

}  // namespace ptx
