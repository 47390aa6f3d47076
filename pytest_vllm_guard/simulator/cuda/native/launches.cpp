// The runtime's ways to launch a kernel, and to ask how many blocks of one fit.
#include <cuda_runtime_api.h>
// This one needs the runtime's types.
#include <cuda_occupancy.h>

#include <set>

#include "capture.h"
#include "kernels.h"
#include "log.h"
#include "profile.h"

using namespace guard;

namespace {

// What the <<<...>>> syntax pushes, and the kernel's host stub pops.
thread_local LaunchShape pushed_shape;

// A handle for a kernel that no library has registered.
const void* kernel_named(const char* name) {
  static auto* names = new std::set<std::string>;
  auto held = lock();
  const std::string& kept = *names->insert(name).first;
  kernel_at(&kept).name = kept.c_str();
  return &kept;
}

}  // namespace

cudaError_t guard::launch_machine_code(const char* call, cudaStream_t stream) {
  return launch(kernel_named(call), {{}, {}, 0, stream}, nullptr);
}

int guard::resident_blocks(const Kernel& kernel, int threads, size_t shared_memory) {
  const Resources used = kernel.resources.value_or(kAssumedResources);

  cudaOccFuncAttributes attributes;
  attributes.maxThreadsPerBlock = kMaxThreadsPerBlock;
  attributes.numRegs = used.registers;
  attributes.sharedSizeBytes = used.static_shared_memory;
  attributes.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN;
  attributes.maxDynamicSharedSizeBytes =
      kernel.shared_memory_limit.value_or(kDefaultSharedMemory - used.static_shared_memory);
  attributes.numBlockBarriers = 1;

  cudaDeviceProp properties;
  cudaGetDeviceProperties(&properties, 0);
  const cudaOccDeviceProp device(properties);
  const cudaOccDeviceState state;
  cudaOccResult result;
  const auto status = cudaOccMaxActiveBlocksPerMultiprocessor(&result, &device, &attributes, &state,
                                                              threads, shared_memory);
  return status == CUDA_OCC_SUCCESS ? result.activeBlocksPerMultiprocessor : -1;
}

extern "C" {

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  pushed_shape = {grid, block, shared, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared,
                                       cudaStream_t* stream) {
  *grid = pushed_shape.grid;
  *block = pushed_shape.block;
  *shared = pushed_shape.shared_memory;
  *stream = pushed_shape.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** handle, const void* function) {
  *handle = function;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* handle, dim3 grid, dim3 block, void** arguments,
                               size_t shared, cudaStream_t stream) {
  return launch(handle, {grid, block, shared, stream}, arguments);
}

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments,
                             size_t shared, cudaStream_t stream) {
  return launch(function, {grid, block, shared, stream}, arguments);
}

cudaError_t cudaLaunchCooperativeKernel(const void* function, dim3 grid, dim3 block,
                                        void** arguments, size_t shared, cudaStream_t stream) {
  return launch(function, {grid, block, shared, stream, {1, 1, 1}, true}, arguments);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function,
                                void** arguments) {
  return launch(function,
                {config->gridDim, config->blockDim, config->dynamicSmemBytes, config->stream,
                 cluster_of(*config), is_cooperative(*config)},
                arguments);
}

void guard_audit_shared_memory(int size) {
  const int attribute = cudaFuncAttributeMaxDynamicSharedMemorySize;
  if (set_kernel_attribute(kernel_named(__func__), attribute, size)) cudaGetLastError();
}

// The generated stubs do not read their stream, so during a capture they are taken to be in it.
int guard_launch_machine_code(const char* call) {
  return launch_machine_code(call, capturing_stream());
}

cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute attribute, int value) {
  return set_kernel_attribute(function, attribute, value);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void* function,
                                                          int threads, size_t shared) {
  const Kernel& kernel = kernel_at(function);
  if (!kernel.resources && policy().logs_launches)
    append_to_log(join("\t", "estimated", kernel.name));
  *blocks = resident_blocks(kernel, threads, shared);
  if (*blocks < 0)
    return refuse(cudaErrorInvalidValue, "an occupancy query for ", threads, " threads");
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks,
                                                                   const void* function,
                                                                   int threads, size_t shared,
                                                                   unsigned) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function, threads, shared);
}
}
