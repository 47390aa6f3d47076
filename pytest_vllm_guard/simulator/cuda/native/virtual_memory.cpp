// The driver's virtual memory, on which vLLM grows its KV cache and torch its expandable segments.
// A reservation has its shadow from the start, so an access to a part that is not mapped is unseen.
#include <cuda.h>

#include <map>
#include <memory>

#include "allocations.h"
#include "driver.h"
#include "log.h"
#include "streams.h"

using namespace guard;

namespace {

constexpr size_t kGranule = 2 << 20;

// It is given back once it has been released, and is no longer mapped.
struct Physical {
  size_t size;
  ~Physical() { refund(size); }
};

using Handle = std::shared_ptr<Physical>;

std::map<CUdeviceptr, Handle>& mappings() {
  static auto* known = new std::map<CUdeviceptr, Handle>;
  return *known;
}

}  // namespace

extern "C" {

CUresult cuMemGetAllocationGranularity(size_t* size, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  *size = kGranule;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* pointer, size_t size, size_t alignment, CUdeviceptr,
                             unsigned long long) {
  return driver_call([&] {
    return reserve(reinterpret_cast<void**>(pointer), size, std::max(alignment, kGranule));
  });
}

CUresult cuMemAddressFree(CUdeviceptr pointer, size_t) {
  return driver_call([&] { return release(reinterpret_cast<void*>(pointer)); });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size, const CUmemAllocationProp*,
                     unsigned long long) {
  if (size % kGranule) return driver_refusal(cudaErrorInvalidValue, "cuMemCreate of ", size);
  if (!charge(size)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = reinterpret_cast<CUmemGenericAllocationHandle>(new Handle(new Physical{size}));
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  delete reinterpret_cast<Handle*>(handle);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr pointer, size_t size, size_t, CUmemGenericAllocationHandle handle,
                  unsigned long long) {
  auto held = lock();
  const Location to = locate(reinterpret_cast<void*>(pointer));
  if (to.type != cudaMemoryTypeDevice || size > to.room) {
    return driver_refusal(cudaErrorInvalidValue, "a mapping outside any reservation");
  }
  mappings()[pointer] = *reinterpret_cast<Handle*>(handle);
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr pointer, size_t size) {
  await_device();
  auto held = lock();
  const Location found = locate(reinterpret_cast<void*>(pointer));
  if (found.type != cudaMemoryTypeDevice || size > found.room) {
    return driver_refusal(cudaErrorInvalidValue, "an unmapping outside any reservation");
  }
  mappings().erase(mappings().lower_bound(pointer), mappings().lower_bound(pointer + size));
  clear(found.bytes, size);
  return CUDA_SUCCESS;
}
}
