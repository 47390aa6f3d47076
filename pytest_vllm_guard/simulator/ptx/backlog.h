// Work that an instruction starts and the hardware ends later. It ends as late as it may, which is
// when a warp waits for it, so that a wait that is missing shows.
#pragma once

#include <functional>
#include <list>
#include <vector>

#include "mbarrier.h"

namespace ptx {

struct Task {
  std::function<void()> work = {};  // It must hold copies of its operands.
  // The tasks of one queue end in their order. Any address will do to name it.
  const void* queue = nullptr;
  // What its end adds to this barrier's counts.
  Mbarrier* barrier = nullptr;
  uint32_t arrivals = 0;
  int32_t bytes = 0;
};

class Backlog {
 public:
  void add(Warp& warp, const Instruction& instruction, Task task);

  // Bulk stores belong to the lane that issued them, which awaits them in groups.
  void add_store(Warp& warp, const Instruction& instruction, int lane, std::function<void()> work);
  void finish_stores(Warp& warp, Mask lanes, uint32_t groups_left);

  // A warp waits for the barrier's present phase.
  void await(Mbarrier& barrier);
  // Returns whether any task ended.
  bool finish_awaited();
  // Ends the barrier's tasks until it is in its next phase.
  bool finish_phase(Mbarrier& barrier);
  bool finish_all();

 private:
  struct Entry {
    Task task;
    Warp* warp;
    const Instruction* instruction;
    uint32_t issue;
    Mask store_of = 0;
    uint32_t group = 0;
  };
  using Position = std::list<Entry>::iterator;

  Position finish(Position entry);

  std::list<Entry> entries_;
  std::vector<std::pair<Mbarrier*, uint32_t>> awaited_;  // With the phase.
};

}  // namespace ptx
