// Hands launches to the PTX executor, while cuda/execution.py asks for that.
#include <utility>

#include "allocations.h"
#include "kernels.h"
#include "log.h"

namespace guard {
namespace {

ptx::Execute executor = nullptr;
unsigned host_threads;
uint64_t most_steps;
uint64_t launches = 0, executed = 0;
thread_local bool paused = false;

// How nvcc embeds device code: a wrapper points to a header, which its entries follow.
struct Wrapper {
  uint32_t magic, version;
  const char* header;
};

struct Header {
  uint32_t magic;
  uint16_t version, size;
  uint64_t entries_size;
};

struct Entry {
  uint16_t kind, version;
  uint32_t size;
  uint64_t payload_size;
  uint32_t compressed_size;
};

constexpr uint32_t kHeaderMagic = 0xba55ed50;
constexpr uint16_t kPtxEntry = 1;

const char* find_ptx(const void* fat_binary) {
  if (!fat_binary) return nullptr;
  const char* at = static_cast<const Wrapper*>(fat_binary)->header;
  const auto& header = *reinterpret_cast<const Header*>(at);
  if (header.magic != kHeaderMagic) return nullptr;
  for (const char* end = (at += header.size) + header.entries_size; at < end;) {
    const auto& entry = *reinterpret_cast<const Entry*>(at);
    if (entry.kind == kPtxEntry && !entry.compressed_size) return at + entry.size;
    at += entry.size + entry.payload_size;
  }
  return nullptr;
}

// Later kernels would read what this one did not write.
void stop(const char* kind, const Kernel& kernel, const char* why) {
  executor = nullptr;
  report_problem(join("\t", "ending", kind, kernel.name, why));
}

}  // namespace

void execute(const Kernel& kernel, const LaunchShape& shape, void** arguments) {
  auto held = lock();  // No other thread may free what the kernel uses.
  ++launches;
  if (!executor || paused) return;
  const char* text = find_ptx(kernel.fat_binary);
  if (!text) return stop("binary", kernel, "");
  const auto& [grid, block, shared_memory, cluster] = shape;
  if (cluster.x * cluster.y * cluster.z > 1) return stop("unknown", kernel, "a cluster of blocks");
  const std::vector<ptx::Region> regions = allocated_regions();
  const ptx::Job job = {
      text,          kernel.name, {grid.x, grid.y, grid.z}, {block.x, block.y, block.z},
      shared_memory, arguments,   regions.data(),           regions.size(),
      host_threads,  most_steps};
  const char* why;
  ++executed;
  const ptx::Ending result = executor(&job, &why);
  if (result != ptx::Ending::kFinished) {
    stop(result == ptx::Ending::kFault ? "fault" : "unknown", kernel, why);
  }
}

}  // namespace guard

extern "C" {

// Returns the one that was in use. With none, launches are only logged.
ptx::Execute guard_swap_executor(ptx::Execute function) {
  return std::exchange(guard::executor, function);
}

// Returns what it was before. While a thread is paused, its launches are only logged.
bool guard_pause(bool pause) { return std::exchange(guard::paused, pause); }

uint64_t guard_count_launches() { return guard::launches; }

uint64_t guard_count_executed() { return guard::executed; }

void guard_limit_executor(unsigned threads, uint64_t steps) {
  guard::host_threads = threads;
  guard::most_steps = steps;
}
}
