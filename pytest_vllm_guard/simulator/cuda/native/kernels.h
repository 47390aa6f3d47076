// Kernels, and the checks that a GPU makes before it launches one.
#pragma once

#include <cuda_runtime_api.h>

#include <optional>
#include <string>

namespace guard {

struct Resources {
  int registers;
  int static_shared_memory;
};

struct Kernel {
  const char* name = "unregistered";
  const void* fat_binary = nullptr;
  std::optional<std::string> library;
  std::optional<Resources> resources;  // Unknown when no device code was compiled.
  std::optional<int> shared_memory_limit;
  bool large_clusters = false;
};

// The kernel for a host function's address, or for a handle that the driver gave out.
Kernel& kernel_at(const void* handle);

struct LaunchShape {
  dim3 grid, block;
  size_t shared_memory;
  dim3 cluster = {1, 1, 1};
};

cudaError_t launch(const void* handle, const LaunchShape& shape, void** arguments);

// Like a GPU, it reports a fault later, and not to the launcher.
void execute(const Kernel& kernel, const LaunchShape& shape, void** arguments);

// The runtime and the driver number these attributes alike.
cudaError_t set_kernel_attribute(const void* handle, int attribute, int value);

// Reads the cluster's size from a runtime or a driver launch configuration.
template <typename Config>
dim3 cluster_of(const Config& config) {
  for (unsigned i = 0; i < config.numAttrs; ++i) {
    if (static_cast<int>(config.attrs[i].id) == cudaLaunchAttributeClusterDimension) {
      // Both attribute types are an id followed by the same union.
      const auto& size = reinterpret_cast<const cudaLaunchAttribute*>(config.attrs)[i].val;
      return {size.clusterDim.x, size.clusterDim.y, size.clusterDim.z};
    }
  }
  return {1, 1, 1};
}

}  // namespace guard
