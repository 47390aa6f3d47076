#include "kernels.h"

#include <dlfcn.h>

#include <filesystem>
#include <fstream>
#include <unordered_map>

#include "allowance.h"
#include "capture.h"
#include "fat_binaries.h"
#include "log.h"
#include "profile.h"

namespace guard {
namespace {

constexpr unsigned kPortableCluster = 8;
constexpr unsigned kLargestCluster = 16;
constexpr int kOversizedSharedMemory = 17;  // An attribute that newer drivers have.

thread_local bool is_watched = false;

std::unordered_map<const void*, Kernel>& kernels() {
  static auto* known = new std::unordered_map<const void*, Kernel>;
  return *known;
}

// wrappers/nvcc.py leaves ptxas's figures beside each object that has device code.
std::optional<Resources> read_resources(const std::filesystem::path& library, const char* kernel) {
  std::error_code ignored;
  for (const auto& file : std::filesystem::directory_iterator(library.parent_path(), ignored)) {
    if (file.path().extension() != ".resources") continue;
    std::ifstream table(file.path());
    std::string name;
    for (Resources used; table >> name >> used.registers >> used.static_shared_memory;) {
      if (name == kernel) return used;
    }
  }
  return std::nullopt;
}

int static_shared_memory(const Kernel& kernel) {
  return kernel.resources ? kernel.resources->static_shared_memory : 0;
}

size_t volume(dim3 size) { return size_t{size.x} * size.y * size.z; }

size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

std::string describe(dim3 size) { return join("x", size.x, size.y, size.z); }

// With CUDA 13, a bad grid or block is an invalid value, and not an invalid configuration.
cudaError_t refuse_if_misshapen(const Kernel& kernel, const LaunchShape& shape) {
  const auto& [grid, block, shared_memory, stream, cluster, is_cooperative] = shape;
  if (!volume(grid) || grid.x > kMaxGridWidth || std::max(grid.y, grid.z) > kMaxGridHeight) {
    return refuse(cudaErrorInvalidValue, "a grid of ", describe(grid), " blocks");
  }
  if (!volume(block) || volume(block) > kMaxThreadsPerBlock || block.z > kMaxBlockDepth) {
    return refuse(cudaErrorInvalidValue, "a block of ", describe(block), " threads");
  }
  const size_t limit =
      kernel.shared_memory_limit.value_or(kDefaultSharedMemory - static_shared_memory(kernel));
  if (shared_memory > limit) {
    return refuse(cudaErrorInvalidValue, "a launch with ", shared_memory,
                  " bytes of shared memory, where the kernel's limit is ", limit);
  }
  if (kernel.resources &&
      round_up(kernel.resources->registers, 8) * round_up(volume(block), kWarpSize) > kRegisters) {
    return refuse(cudaErrorLaunchOutOfResources, "a block of ", volume(block), " threads with ",
                  kernel.resources->registers, " registers each");
  }
  const unsigned largest = largest_cluster(kernel);
  if (!volume(cluster) || volume(cluster) > largest || grid.x % cluster.x || grid.y % cluster.y ||
      grid.z % cluster.z) {
    return refuse(cudaErrorInvalidClusterSize, "a cluster of ", describe(cluster), " in a grid of ",
                  describe(grid));
  }
  if (is_cooperative) {
    const int room =
        resident_blocks(kernel, volume(block), shared_memory) * profile().multiprocessors;
    if (static_cast<int64_t>(volume(grid)) > room) {
      return refuse(cudaErrorCooperativeLaunchTooLarge, "a cooperative launch of ", volume(grid),
                    " blocks, where ", room, " fit at once");
    }
  }
  return cudaSuccess;
}

}  // namespace

Kernel& kernel_at(const void* handle) {
  auto held = lock();
  Kernel& kernel = kernels()[handle];
  if (!kernel.library) {
    Dl_info found;
    kernel.library = dladdr(handle, &found) && found.dli_fname ? found.dli_fname : "";
    kernel.resources = read_resources(*kernel.library, kernel.name);
  }
  return kernel;
}

unsigned largest_cluster(const Kernel& kernel) {
  return kernel.large_clusters ? kLargestCluster : kPortableCluster;
}

cudaError_t launch(const void* handle, const LaunchShape& shape, void** arguments) {
  Kernel& kernel = kernel_at(handle);
  if (policy().launches_torch && !kernel.launches) {  // CUDA loads a kernel at its first launch.
    if (!may_run_here(kernel.fat_binary)) {
      return refuse(cudaErrorNoKernelImageForDevice,
                    "a kernel built for other GPUs: ", kernel.name);
    }
    if (kernel.fat_binary && !allow_for(rates().kernel)) return fail(cudaErrorMemoryAllocation);
  }
  if (!policy().launches_torch && kernel.library->find("/libtorch_") != std::string::npos) {
    report_problem(join("\t", "escaped", kernel.name));
    return cudaSuccess;
  }
  if (const cudaError_t refusal = refuse_if_misshapen(kernel, shape)) {
    return spoil_capture_of(shape.stream, refusal);
  }
  if (const cudaError_t refusal = refuse_if_unusable(shape.stream, "a launch")) return refusal;
  if (policy().logs_launches || is_watched) {
    append_to_log(join("\t", "launch", kernel.name, *kernel.library, describe(shape.grid),
                       describe(shape.block), shape.shared_memory));
  }
  count_launch(kernel);
  if (is_captured(shape.stream, &kernel)) {
    if (policy().replays_graphs) add_node(later_execution(kernel, shape, arguments));
  } else if (!work_is_late()) {
    execute(kernel, shape, arguments);
  } else if (const Node node = later_execution(kernel, shape, arguments)) {
    enqueue(shape.stream, node());
  }
  return cudaSuccess;
}

cudaError_t set_kernel_attribute(const void* handle, int attribute, int value) {
  Kernel& kernel = kernel_at(handle);
  switch (attribute) {
    case cudaFuncAttributeMaxDynamicSharedMemorySize:
      if (value < 0 || value > profile().shared_memory_per_block() - static_shared_memory(kernel)) {
        return refuse(cudaErrorInvalidValue, "a kernel that needs ",
                      value + static_shared_memory(kernel),
                      " bytes of shared memory, where the GPU's limit is ",
                      profile().shared_memory_per_block());
      }
      kernel.shared_memory_limit = value;
      return cudaSuccess;
    case cudaFuncAttributeNonPortableClusterSizeAllowed:
      kernel.large_clusters = value;
      return cudaSuccess;
    case cudaFuncAttributePreferredSharedMemoryCarveout:  // These two are only hints.
    case cudaFuncAttributeClusterSchedulingPolicyPreference:
      return cudaSuccess;
    case kOversizedSharedMemory:  // Triton tries it, and goes on without.
      return cudaErrorInvalidValue;
    default:
      return static_cast<cudaError_t>(
          guard_unmodelled(join(" ", "kernel attribute", attribute).c_str()));
  }
}

}  // namespace guard

// Where launches are only tallied, a thread's are logged while it is watched.
extern "C" void guard_watch_launches(bool watch) { guard::is_watched = watch; }

extern "C" bool guard_is_paused();

// CUB asks this of an empty kernel, to learn which architecture its module was built for.
extern "C" cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* function) {
  using namespace guard;
  const Kernel& kernel = kernel_at(function);
  // A paused launcher's choice of a kernel changes no result, as a contract does the work.
  if (!kernel.resources && !policy().launches_torch && !guard_is_paused()) {
    return static_cast<cudaError_t>(guard_unmodelled("the attributes of a prebuilt kernel"));
  }
  const auto [registers, shared_memory] = kernel.resources.value_or(kAssumedResources);
  const int warps = kRegisters / (round_up(std::max(registers, 1), 8) * kWarpSize);
  // An older runtime's structure is shorter, so only fields that all of them have are written.
  attributes->sharedSizeBytes = shared_memory;
  attributes->constSizeBytes = attributes->localSizeBytes = 0;
  attributes->maxThreadsPerBlock = std::min(kMaxThreadsPerBlock, warps * kWarpSize);
  attributes->numRegs = registers;
  attributes->ptxVersion = attributes->binaryVersion = architecture_here(kernel.fat_binary);
  attributes->maxDynamicSharedSizeBytes =
      kernel.shared_memory_limit.value_or(kDefaultSharedMemory - shared_memory);
  return cudaSuccess;
}

// The calls that nvcc generates to register a library's kernels.
extern "C" {

void** __cudaRegisterFatBinary(void* fat_binary) { return static_cast<void**>(fat_binary); }

char __cudaInitModule(void**) { return 1; }

void __cudaRegisterFunction(void** fat_binary, const char* host_function, char*, const char* name) {
  auto held = guard::lock();
  guard::Kernel& kernel = guard::kernels()[host_function];
  kernel.name = name;
  kernel.fat_binary = fat_binary;
}
}
