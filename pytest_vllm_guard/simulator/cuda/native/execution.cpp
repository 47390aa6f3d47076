// Hands launches to the PTX executor, while cuda/execution.py asks for that.
#include <cmath>
#include <cstring>
#include <map>
#include <utility>

#include "allocations.h"
#include "fat_binaries.h"
#include "kernels.h"
#include "log.h"
#include "profile.h"

namespace guard {
namespace {

ptx::Execute executor = nullptr;
unsigned host_threads;
uint64_t most_steps;
uint64_t executed = 0;
thread_local bool paused = false;
double steps_left = INFINITY;
bool has_stopped = false;

// Returns PTX that was compiled from the kernel's source, or null.
using SourceFinder = const char* (*)(const char* kernel, const char* library);
SourceFinder find_in_source = nullptr;

// The size of each range, by its address.
std::map<uint64_t, uint64_t>& withheld() {
  static auto* ranges = new std::map<uint64_t, uint64_t>;
  return *ranges;
}

std::vector<ptx::Region> visible_regions() {
  std::vector<ptx::Region> regions;
  for (ptx::Region rest : allocated_regions()) {
    const uint64_t end = rest.address + rest.size;
    for (auto at = withheld().lower_bound(rest.address);
         at != withheld().end() && at->first + at->second <= end; ++at) {
      const uint64_t before = at->first - rest.address, passed = before + at->second;
      if (before) regions.push_back({rest.address, before, rest.bytes});
      regions.push_back({at->first, at->second, nullptr});
      rest = {rest.address + passed, rest.size - passed, rest.bytes + passed};
    }
    regions.push_back(rest);
  }
  return regions;
}

// Later kernels would read what this one did not write. If few are computed, most do so anyway.
void stop(const char* kind, const char* kernel, const char* why) {
  if (!policy().computes_only_steering) executor = nullptr;
  has_stopped = true;
  report_problem(join("\t", "ending", kind, kernel, why));
}

}  // namespace

void execute(Kernel& kernel, const LaunchShape& shape, void** arguments) {
  auto held = lock();  // No other thread may free what the kernel uses.
  if (!executor || paused || (policy().computes_only_steering && !kernel.ptx)) return;
  if (!kernel.ptx && find_in_source) {
    kernel.ptx = find_in_source(kernel.name, kernel.library->c_str());
    if (!executor) return;  // Its source does not compile.
  }
  const char* text = kernel.ptx ? kernel.ptx : find_ptx(kernel.fat_binary);
  if (!text) return stop("binary", kernel.name, "");
  const auto& [grid, block, shared_memory, stream, cluster, is_cooperative] = shape;
  if (cluster.x * cluster.y * cluster.z > 1)
    return stop("unknown", kernel.name, "a cluster of blocks");
  const std::vector<ptx::Region> regions = visible_regions();
  const ptx::Job job = {
      text,          kernel.name, {grid.x, grid.y, grid.z}, {block.x, block.y, block.z},
      shared_memory, arguments,   regions.data(),           regions.size(),
      host_threads,  most_steps,  is_cooperative,           &steps_left};
  const char* why;
  ++executed;
  const ptx::Ending result = executor(&job, &why);
  if (result == ptx::Ending::kFinished) {
    kernel.executed = true;
  } else if (std::strstr(why, ptx::kWithheld)) {
    kernel.ptx = nullptr;
  } else if (result == ptx::Ending::kOverBudget) {
    stop("budget", kernel.name, "");
  } else {
    stop(result == ptx::Ending::kFault ? "fault" : "unknown", kernel.name, why);
  }
}

}  // namespace guard

extern "C" {

// Returns the one that was in use. With none, launches are only logged.
ptx::Execute guard_swap_executor(ptx::Execute function) {
  guard::has_stopped = false;
  return std::exchange(guard::executor, function);
}

// Whether a kernel has been left unfinished since the PTX executor was last chosen.
bool guard_has_stopped() { return guard::has_stopped; }

// For work that is not a launch of the stand-in's.
void guard_stop(const char* kind, const char* name, const char* why) {
  guard::stop(kind, name, why);
}

double* guard_steps_left() { return &guard::steps_left; }

void guard_set_source_finder(guard::SourceFinder function) { guard::find_in_source = function; }

// Returns what it was before. While a thread is paused, its launches are only logged.
bool guard_pause(bool pause) { return std::exchange(guard::paused, pause); }

// A kernel that touches this range is stopped there, and is not executed again.
void guard_withhold(uint64_t address, uint64_t size) {
  auto held = guard::lock();
  guard::withheld()[address] = size;
}

// The text must stay where it is.
void guard_attach_ptx(const void* handle, const char* text) { guard::kernel_at(handle).ptx = text; }

uint64_t guard_count_executed() { return guard::executed; }

void guard_limit_executor(unsigned threads, uint64_t steps) {
  guard::host_threads = threads;
  guard::most_steps = steps;
}
}
