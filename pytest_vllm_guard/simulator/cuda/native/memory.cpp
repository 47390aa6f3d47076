// Device memory. A device pointer is unreadable, so that a host dereference faults as it does with
// a real GPU. Its bytes live in a shadow mapping that takes no RAM until it is written.
#include <cuda.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>

#include "allocations.h"
#include "callers.h"
#include "capture.h"
#include "driver.h"
#include "log.h"
#include "profile.h"

namespace guard {
namespace {

struct Allocation {
  size_t size;
  size_t span;  // The size in whole pages, plus one that catches an overrun.
  char* bytes;
  cudaMemoryType type;
  size_t charged;
  char* mapping;  // Null if the memory is the caller's own, and was only registered.
  size_t mapped;
  int device = current_device;
};

struct Memory {
  std::map<const char*, Allocation> allocations;
  size_t device_bytes = 0;
};

Memory& memory() {
  static auto* state = new Memory;
  return *state;
}

// It throws torch's OutOfMemoryError. See torch/allocator.py.
using Raiser = void (*)(size_t size);
Raiser (*find_raiser)() = nullptr;

size_t page_size() { return sysconf(_SC_PAGESIZE); }

// A GPU aligns what it allocates to 2 MiB, and libraries that divide it up count on that.
constexpr size_t kAlignment = 2 << 20;

cudaError_t allocate(void** pointer, size_t size, cudaMemoryType type, size_t charged,
                     size_t alignment) {
  auto held = lock();
  if (!charge(charged)) return fail(cudaErrorMemoryAllocation);
  const bool on_device = type == cudaMemoryTypeDevice;
  const size_t span = ((size + page_size() - 1) / page_size() + 1) * page_size();
  const size_t mapped = (on_device ? 2 * span : span) + alignment - page_size();
  void* mapping =
      mmap(nullptr, mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  char* start = static_cast<char*>(mapping) + -reinterpret_cast<uintptr_t>(mapping) % alignment;
  char* bytes = on_device ? start + span : start;
  if (mapping == MAP_FAILED || mprotect(bytes, span - page_size(), PROT_READ | PROT_WRITE)) {
    refund(charged);
    guard_unmodelled("an allocation that this machine's address space limit does not allow");
    return fail(cudaErrorMemoryAllocation);
  }
  madvise(bytes, span, MADV_NOHUGEPAGE);  // One byte written must not take 2 MiB of RAM.
  // What was registered here has been unmapped since.
  auto& known = memory().allocations;
  char* const first = static_cast<char*>(mapping);
  known.erase(known.lower_bound(first), known.lower_bound(first + mapped));
  known[start] = {size, span, bytes, type, charged, first, mapped};
  *pointer = start;
  return cudaSuccess;
}

cudaError_t free_of_type(void* pointer, cudaMemoryType type, const char* call) {
  if (const cudaError_t refusal = refuse_if_unsafe(call)) return refusal;
  await_device();
  const cudaMemoryType found = locate(pointer).type;
  if (found == type || found == cudaMemoryTypeUnregistered) return release(pointer);
  return refuse(cudaErrorInvalidValue, call, " of ",
                found == cudaMemoryTypeHost ? "host" : "device", " memory");
}

}  // namespace

bool charge(size_t size) {
  auto held = lock();
  if (size > profile().memory - memory().device_bytes) return false;
  memory().device_bytes += size;
  return true;
}

void refund(size_t size) {
  auto held = lock();
  memory().device_bytes -= size;
}

cudaError_t reserve(void** pointer, size_t size, size_t alignment) {
  return allocate(pointer, size, cudaMemoryTypeDevice, 0, alignment);
}

cudaError_t release(void* pointer) {
  if (!pointer) return cudaSuccess;
  auto held = lock();
  auto found = memory().allocations.find(static_cast<char*>(pointer));
  if (found == memory().allocations.end() || !found->second.mapping) {
    return refuse(cudaErrorInvalidValue, "a pointer that was not allocated is freed");
  }
  refund(found->second.charged);
  forget_tensors(reinterpret_cast<uint64_t>(pointer), found->second.size);
  munmap(found->second.mapping, found->second.mapped);
  memory().allocations.erase(found);
  return cudaSuccess;
}

Location locate(const void* pointer) {
  auto held = lock();
  char* address = static_cast<char*>(const_cast<void*>(pointer));
  auto next = memory().allocations.upper_bound(address);
  if (next != memory().allocations.begin()) {
    const auto& [start, allocation] = *std::prev(next);
    if (size_t offset = address - start; offset < allocation.span) {
      const size_t room = offset < allocation.size ? allocation.size - offset : 0;
      return {allocation.bytes + offset, room, allocation.type, start, allocation.device};
    }
  }
  return {address, SIZE_MAX, cudaMemoryTypeUnregistered};
}

// Workspaces are hundreds of megabytes, which must not be written.
void clear(char* bytes, size_t size) {
  const size_t head = std::min(size, -reinterpret_cast<uintptr_t>(bytes) % page_size());
  const size_t body = (size - head) / page_size() * page_size();
  std::memset(bytes, 0, head);
  if (body && madvise(bytes + head, body, MADV_DONTNEED)) std::memset(bytes + head, 0, body);
  std::memset(bytes + head + body, 0, size - head - body);
}

std::vector<ptx::Region> allocated_regions() {
  auto held = lock();
  std::vector<ptx::Region> regions;
  for (const auto& [start, allocation] : memory().allocations) {
    add_tensors_of({reinterpret_cast<uint64_t>(start), allocation.size, allocation.bytes}, regions);
  }
  return regions;
}

}  // namespace guard

using namespace guard;

extern "C" {

void* guard_host_address(const void* pointer) { return locate(pointer).bytes; }

void guard_on_out_of_memory(Raiser (*find)()) { find_raiser = find; }

cudaError_t cudaMalloc(void** pointer, size_t size) {
  if (const cudaError_t refusal = refuse_if_unsafe(__func__)) return refusal;
  *pointer = nullptr;
  if (!size) return cudaSuccess;
  const cudaError_t error = allocate(pointer, size, cudaMemoryTypeDevice, size,
                                     policy().caches_memory ? kAlignment : page_size());
  if (!error) spoil_new_memory(locate(*pointer).bytes, size);
  if (error && find_raiser && lies_in("libc10_cuda", __builtin_return_address(0))) {
    cudaGetLastError();  // torch's allocator checks that none is pending.
    if (const Raiser raise = find_raiser()) raise(size);
  }
  return error ? fail(error) : error;
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) {
  if (const cudaError_t refusal = refuse_if_unsafe(__func__)) return refusal;
  return allocate(pointer, size, cudaMemoryTypeHost, 0, page_size());
}

cudaError_t cudaMallocHost(void** pointer, size_t size) { return cudaHostAlloc(pointer, size, 0); }

cudaError_t cudaFree(void* pointer) {
  return free_of_type(pointer, cudaMemoryTypeDevice, __func__);
}

cudaError_t cudaFreeHost(void* pointer) {
  return free_of_type(pointer, cudaMemoryTypeHost, __func__);
}

// Nothing is pinned, so the pages take no RAM until they are written. Callers expect these two
// calls to fail at times, and go on without, so a failure is not logged.
cudaError_t cudaHostRegister(void* pointer, size_t size, unsigned) {
  if (const cudaError_t refusal = refuse_if_unsafe(__func__)) return refusal;
  auto held = lock();
  char* const start = static_cast<char*>(pointer);
  auto& known = memory().allocations;
  if (!start || !size) return fail(cudaErrorInvalidValue);
  if (const auto after = known.lower_bound(start + size); after != known.begin()) {
    const auto& [last, allocation] = *std::prev(after);
    if (last + allocation.span > start) {
      return fail(allocation.mapping ? cudaErrorInvalidValue
                                     : cudaErrorHostMemoryAlreadyRegistered);
    }
  }
  known[start] = {size, size, start, cudaMemoryTypeHost, 0, nullptr, 0};
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* pointer) {
  if (const cudaError_t refusal = refuse_if_unsafe(__func__)) return refusal;
  await_device();
  auto held = lock();
  if (locate(pointer).type == cudaMemoryTypeUnregistered) {
    return fail(cudaErrorHostMemoryNotRegistered);
  }
  const auto found = memory().allocations.find(static_cast<char*>(pointer));
  if (found == memory().allocations.end() || found->second.mapping) {
    return fail(cudaErrorInvalidValue);
  }
  memory().allocations.erase(found);
  return cudaSuccess;
}

cudaError_t cudaHostGetDevicePointer(void** device, void* host, unsigned) {
  *device = host;
  return locate(host).type == cudaMemoryTypeHost ? cudaSuccess : fail(cudaErrorInvalidValue);
}

// Triton asks this of every argument, and so refuses a CPU tensor.
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute which, CUdeviceptr pointer) {
  const Location found = locate(reinterpret_cast<void*>(pointer));
  if (found.type == cudaMemoryTypeUnregistered) return CUDA_ERROR_INVALID_VALUE;
  if (which == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR) {
    pointer = reinterpret_cast<CUdeviceptr>(found.start);
  } else if (which != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) {
    return driver_gap(join(" ", "pointer attribute", which));
  }
  *static_cast<CUdeviceptr*>(value) = pointer;
  return CUDA_SUCCESS;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  // Only the fields that every CUDA release has: the caller's struct may be the shorter one.
  void* address = const_cast<void*>(pointer);
  attributes->type = locate(pointer).type;
  attributes->device = locate(pointer).device;
  attributes->devicePointer = attributes->type == cudaMemoryTypeUnregistered ? nullptr : address;
  attributes->hostPointer = attributes->type == cudaMemoryTypeDevice ? nullptr : address;
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  auto held = lock();
  *total = profile().memory;
  *free = *total - memory().device_bytes;
  return cudaSuccess;
}
}
