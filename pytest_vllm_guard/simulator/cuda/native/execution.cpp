// Hands launches to the PTX executor, while cuda/execution.py asks for that.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <regex>
#include <utility>

#include "allocations.h"
#include "capture.h"
#include "fat_binaries.h"
#include "kernels.h"
#include "log.h"
#include "profile.h"

namespace guard {
namespace {

// The rest of a large allocation stays zero, and so takes no RAM.
constexpr size_t kMostSpoiled = 4 << 20;

ptx::Execute executor = nullptr;
unsigned host_threads;
uint64_t most_steps, seed, watched;
uint32_t unwritten;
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

void stop(const char* kind, const char* kernel, const char* why) {
  if (!policy().outlives_unfinished_kernels) executor = nullptr;
  has_stopped = true;
  report_problem(join("\t", "ending", kind, kernel, why));
}

void stop(const char* kind, Kernel& kernel, const char* why) {
  kernel.was_left_unfinished = policy().replays_graphs;  // Or each replay would report it again.
  stop(kind, kernel.name, why);
}

// What a kernel makes of unwritten global memory is often padding, which only a test can judge.
void report_chance(ptx::Ending result, const Kernel& kernel, const char* why) {
  using ptx::Ending;
  if (result == Ending::kUnwrittenGlobal) append_to_log(join("\t", "unwritten", kernel.name, why));
  if (result == Ending::kRace || result == Ending::kUnwrittenShared) {
    report_problem(
        join("\t", "ending", result == Ending::kRace ? "race" : "unwritten", kernel.name, why));
  }
}

// Returns null if the kernel is not to be executed, or cannot be.
const char* text_to_execute(Kernel& kernel) {
  if (!executor || paused || is_muted || kernel.was_left_unfinished) return nullptr;
  if (kernel.ptx || policy().computes_only_steering) return kernel.ptx;
  if (find_in_source) kernel.ptx = find_in_source(kernel.name, kernel.library->c_str());
  if (!executor) return nullptr;  // Its source does not compile.
  if (!kernel.ptx) kernel.ptx = find_ptx(kernel.fat_binary);
  if (!kernel.ptx) stop("binary", kernel, "");
  return kernel.ptx;
}

const std::vector<size_t>& parameter_sizes(const Kernel& kernel) {
  static auto* known = new std::map<const Kernel*, std::vector<size_t>>;
  const auto [found, is_new] = known->try_emplace(&kernel);
  const char* entry =
      is_new ? std::strstr(kernel.ptx, join("", ".entry ", kernel.name, "(").c_str()) : nullptr;
  for (const char* at = entry; at && *at != ')';) {
    const std::string parameter(at + 1, std::strcspn(at + 1, ",)"));
    at += 1 + parameter.size();
    static const std::regex type(R"(\s\.[bsuf](\d+)\s)");
    if (std::smatch bits; std::regex_search(parameter, bits, type)) {
      const size_t count = parameter.find('[');
      found->second.push_back(
          std::stoi(bits[1]) / 8 *
          (count == parameter.npos ? 1 : std::stoi(parameter.substr(count + 1))));
    }
  }
  return found->second;
}

void execute_within(std::vector<ptx::Region> regions, Kernel& kernel, const LaunchShape& shape,
                    void** arguments) {
  auto held = lock();  // No other thread may free what the kernel uses.
  const char* text = text_to_execute(kernel);
  if (!text) return;
  const auto& [grid, block, shared_memory, stream, cluster, is_cooperative] = shape;
  ptx::Job job = {text,
                  kernel.name,
                  {grid.x, grid.y, grid.z},
                  {block.x, block.y, block.z},
                  shared_memory,
                  arguments,
                  regions.data(),
                  regions.size(),
                  host_threads,
                  most_steps,
                  is_cooperative,
                  &steps_left,
                  {cluster.x, cluster.y, cluster.z},
                  seed,
                  watched};
  const char* why;
  ++executed;
  ptx::Ending result = executor(&job, &why);
  if (take_write_to_a_gap()) {  // With no gaps, the executor names the access.
    remove_gaps(regions);
    job.region_count = regions.size();
    if (executor(&job, &why) != ptx::Ending::kFault) why = "a write past the end of a tensor";
    result = ptx::Ending::kFault;
  }
  if (result == ptx::Ending::kFinished || result >= ptx::Ending::kRace) {
    kernel.executed = true;
    report_chance(result, kernel, why);
  } else if (std::strstr(why, ptx::kWithheld)) {
    if (policy().has_real_ranks) stop("unknown", kernel, "memory that ranks share");
    kernel.ptx = nullptr;
  } else if (result == ptx::Ending::kOverBudget) {
    stop("budget", kernel, "");
  } else {
    stop(result == ptx::Ending::kFault ? "fault" : "unknown", kernel, why);
  }
}

}  // namespace

void spoil_new_memory(char* bytes, size_t size) {
  if (!executor || !unwritten) return;
  std::fill_n(reinterpret_cast<uint32_t*>(bytes), (std::min(size, kMostSpoiled) + 3) / 4,
              unwritten);
}

Node later_execution(Kernel& kernel, const LaunchShape& shape, void** arguments) {
  auto held = lock();
  if (!text_to_execute(kernel)) return {};
  std::vector<std::string> values;
  for (size_t size : parameter_sizes(kernel)) {
    values.emplace_back(static_cast<const char*>(arguments[values.size()]), size);
  }
  return [&kernel, shape, values]() -> Work {
    // By the time that it runs, torch may have given its tensors' memory to others.
    auto held = lock();
    return [&kernel, shape, values = values, regions = visible_regions()]() mutable {
      std::vector<void*> pointers;
      for (std::string& each : values) pointers.push_back(each.data());
      execute_within(std::move(regions), kernel, shape, pointers.data());
    };
  };
}

void execute(Kernel& kernel, const LaunchShape& shape, void** arguments) {
  auto held = lock();
  if (text_to_execute(kernel)) execute_within(visible_regions(), kernel, shape, arguments);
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

// Adds work that Python does in a kernel's place to the graph. It reads and writes these addresses.
void guard_add_node(void (*work)(int), int index, const char* name, void** addresses, int count) {
  using namespace guard;
  std::vector<std::pair<void*, char*>> used;
  for (int i = 0; i < count; ++i) used.emplace_back(addresses[i], locate(addresses[i]).bytes);
  add_to_replay([work, index, used, name = std::string(name)] {
    for (const auto& [address, bytes] : used) {
      const Location now = locate(address);
      if (now.type == cudaMemoryTypeUnregistered || now.bytes != bytes) {
        return stop("fault", name.c_str(), "a graph uses memory that has been freed");
      }
    }
    work(index);
  });
}

bool guard_is_paused() { return guard::paused; }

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

// cuda/chance.py explains these.
void guard_set_chance(uint64_t seed, uint64_t watched, uint64_t unwritten) {
  guard::seed = seed;
  guard::watched = watched;
  guard::unwritten = unwritten;
}

void guard_limit_executor(unsigned threads, uint64_t steps) {
  guard::host_threads = threads;
  guard::most_steps = steps;
}
}
