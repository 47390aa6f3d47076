// Kernels, and the checks that a GPU makes before it launches one.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <optional>
#include <string>

#include "streams.h"

namespace guard {

struct Resources {
  int registers;
  int static_shared_memory;
};

// For a prebuilt kernel, whose own figures are in its machine code.
constexpr Resources kAssumedResources = {32, 0};

struct Kernel {
  const char* name = "unregistered";
  const void* fat_binary = nullptr;
  std::optional<std::string> library;
  std::optional<Resources> resources;  // Unknown when no device code was compiled.
  std::optional<int> shared_memory_limit;
  bool large_clusters = false;
  bool is_from_ptx = false;   // The driver loaded it as text, as it does Triton's.
  const char* ptx = nullptr;  // Where only steering is computed, no other kernel is executed.
  uint64_t launches = 0;
  bool executed = false;
  bool was_left_unfinished = false;
};

// The kernel for a host function's address, or for a handle that the driver gave out.
Kernel& kernel_at(const void* handle);

unsigned largest_cluster(const Kernel& kernel);

// How many blocks a multiprocessor holds. It is -1 if it could hold none of so many threads.
int resident_blocks(const Kernel& kernel, int threads, size_t shared_memory);

struct LaunchShape {
  dim3 grid, block;
  size_t shared_memory;
  cudaStream_t stream = nullptr;
  dim3 cluster = {1, 1, 1};
  bool is_cooperative = false;
};

cudaError_t launch(const void* handle, const LaunchShape& shape, void** arguments);

// Like a GPU, it reports a fault later, and not to the launcher.
void execute(Kernel& kernel, const LaunchShape& shape, void** arguments);

// Each replay of a graph calls this, and enqueues the work that it returns.
using Node = std::function<Work()>;

// The same for later, with the arguments' present values. It is empty if nothing would be done.
Node later_execution(Kernel& kernel, const LaunchShape& shape, void** arguments);

void count_launch(Kernel& kernel);

// For a call of a library whose kernels, and their shapes, are its own secret.
cudaError_t launch_machine_code(const char* call, cudaStream_t stream);

// The runtime and the driver number these attributes alike.
cudaError_t set_kernel_attribute(const void* handle, int attribute, int value);

// Finds an attribute in a runtime or a driver launch configuration.
template <typename Config>
const cudaLaunchAttributeValue* attribute_of(const Config& config, cudaLaunchAttributeID id) {
  // Both attribute types are an id followed by the same union.
  const auto* attributes = reinterpret_cast<const cudaLaunchAttribute*>(config.attrs);
  for (unsigned i = 0; i < config.numAttrs; ++i) {
    if (attributes[i].id == id) return &attributes[i].val;
  }
  return nullptr;
}

template <typename Config>
dim3 cluster_of(const Config& config) {
  const auto* size = attribute_of(config, cudaLaunchAttributeClusterDimension);
  return size ? dim3(size->clusterDim.x, size->clusterDim.y, size->clusterDim.z) : dim3(1, 1, 1);
}

template <typename Config>
bool is_cooperative(const Config& config) {
  const auto* given = attribute_of(config, cudaLaunchAttributeCooperative);
  return given && given->cooperative;
}

}  // namespace guard
