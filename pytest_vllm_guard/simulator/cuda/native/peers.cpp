// Memory that ranks share, and the flags by which their streams wait for one another.
#include <unistd.h>

#include <cstring>

#include "allocations.h"
#include "driver.h"
#include "profile.h"

namespace guard {
namespace {

struct SharedMemory {
  void* pointer;
  size_t size;
  pid_t owner;
};

// Work on a stream is done at once, so a flag has nothing to order. Only its address is checked.
CUresult use_flag(const char* call, CUdeviceptr address) {
  if (!policy().has_absent_ranks) return driver_gap(call);
  const Location found = locate(reinterpret_cast<void*>(address));
  if (found.type == cudaMemoryTypeUnregistered || found.room < sizeof(cuuint64_t)) {
    return driver_refusal(cudaErrorInvalidValue, call, " on memory that is not allocated");
  }
  return CUDA_SUCCESS;
}

}  // namespace
}  // namespace guard

using namespace guard;

extern "C" {

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* pointer) {
  if (!policy().has_ranks) return static_cast<cudaError_t>(guard_unmodelled(__func__));
  const SharedMemory shared = {pointer, locate(pointer).room, getpid()};
  *handle = {};
  std::memcpy(handle, &shared, sizeof shared);
  return cudaSuccess;
}

// An absent rank's memory is this rank's own. Another process's has its size, and no data.
cudaError_t cudaIpcOpenMemHandle(void** pointer, cudaIpcMemHandle_t handle, unsigned) {
  if (!policy().has_ranks) return static_cast<cudaError_t>(guard_unmodelled(__func__));
  SharedMemory shared;
  std::memcpy(&shared, &handle, sizeof shared);
  *pointer = shared.pointer;
  if (shared.owner == getpid()) return cudaSuccess;
  if (const cudaError_t error = reserve(pointer, shared.size, getpagesize())) return error;
  if (policy().has_real_ranks) guard_withhold(reinterpret_cast<uint64_t>(*pointer), shared.size);
  return cudaSuccess;
}

CUresult cuStreamWaitValue64(CUstream, CUdeviceptr address, cuuint64_t, unsigned) {
  return use_flag("cuStreamWaitValue64", address);
}

CUresult cuStreamWriteValue64(CUstream, CUdeviceptr address, cuuint64_t, unsigned) {
  return use_flag("cuStreamWriteValue64", address);
}
}
