// Device memory. A device pointer is unreadable, so that a host dereference faults as it does with
// a real GPU. Its bytes live in a shadow mapping that takes no RAM until it is written.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>

#include "allocations.h"
#include "log.h"
#include "profile.h"

namespace guard {
namespace {

struct Allocation {
  size_t size;
  size_t span;  // The size in whole pages, plus one that catches an overrun.
  char* bytes;
  cudaMemoryType type;
};

struct Memory {
  std::map<const char*, Allocation> allocations;
  size_t device_bytes = 0;
};

Memory& memory() {
  static auto* state = new Memory;
  return *state;
}

// It throws torch's OutOfMemoryError. See ops/allocator.py.
using Raiser = void (*)(size_t size);
Raiser (*find_raiser)() = nullptr;

bool is_torchs_allocator(const void* caller) {
  Dl_info found;
  return dladdr(caller, &found) && found.dli_fname && std::strstr(found.dli_fname, "libc10_cuda");
}

size_t page_size() { return sysconf(_SC_PAGESIZE); }

cudaError_t allocate(void** pointer, size_t size, cudaMemoryType type) {
  auto held = lock();
  const bool on_device = type == cudaMemoryTypeDevice;
  if (on_device && size > profile().memory - memory().device_bytes) {
    return fail(cudaErrorMemoryAllocation);
  }
  const size_t span = ((size + page_size() - 1) / page_size() + 1) * page_size();
  void* mapping = mmap(nullptr, on_device ? 2 * span : span, PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  char* start = static_cast<char*>(mapping);
  char* bytes = on_device ? start + span : start;
  if (mapping == MAP_FAILED || mprotect(bytes, span - page_size(), PROT_READ | PROT_WRITE)) {
    guard_unmodelled("an allocation that this machine's address space limit does not allow");
    return fail(cudaErrorMemoryAllocation);
  }
  memory().allocations[start] = {size, span, bytes, type};
  if (on_device) memory().device_bytes += size;
  *pointer = start;
  return cudaSuccess;
}

cudaError_t release(void* pointer) {
  if (!pointer) return cudaSuccess;
  auto held = lock();
  auto found = memory().allocations.find(static_cast<char*>(pointer));
  if (found == memory().allocations.end()) {
    return refuse(cudaErrorInvalidValue, "a pointer that was not allocated is freed");
  }
  const Allocation& allocation = found->second;
  const bool on_device = allocation.type == cudaMemoryTypeDevice;
  if (on_device) memory().device_bytes -= allocation.size;
  munmap(pointer, on_device ? 2 * allocation.span : allocation.span);
  memory().allocations.erase(found);
  return cudaSuccess;
}

struct Location {
  char* bytes;
  size_t room;
  cudaMemoryType type;
};

Location locate(const void* pointer) {
  auto held = lock();
  char* address = static_cast<char*>(const_cast<void*>(pointer));
  auto next = memory().allocations.upper_bound(address);
  if (next != memory().allocations.begin()) {
    const auto& [start, allocation] = *std::prev(next);
    if (size_t offset = address - start; offset < allocation.span) {
      const size_t room = offset < allocation.size ? allocation.size - offset : 0;
      return {allocation.bytes + offset, room, allocation.type};
    }
  }
  return {address, SIZE_MAX, cudaMemoryTypeUnregistered};
}

cudaError_t refuse_overrun(const char* what, size_t size, size_t room) {
  return refuse(cudaErrorInvalidValue, what, " of ", size, " bytes overruns an allocation with ",
                room, " left");
}

// Hands whole pages back instead of writing them: workspaces are hundreds of megabytes.
void clear(char* bytes, size_t size) {
  const size_t head = std::min(size, -reinterpret_cast<uintptr_t>(bytes) % page_size());
  const size_t body = (size - head) / page_size() * page_size();
  std::memset(bytes, 0, head);
  if (madvise(bytes + head, body, MADV_DONTNEED)) std::memset(bytes + head, 0, body);
  std::memset(bytes + head + body, 0, size - head - body);
}

}  // namespace

std::vector<ptx::Region> allocated_regions() {
  auto held = lock();
  std::vector<ptx::Region> regions;
  for (const auto& [start, allocation] : memory().allocations) {
    regions.push_back({reinterpret_cast<uint64_t>(start), allocation.size, allocation.bytes});
  }
  return regions;
}

}  // namespace guard

using namespace guard;

extern "C" {

void* guard_host_address(const void* pointer) { return locate(pointer).bytes; }

void guard_on_out_of_memory(Raiser (*find)()) { find_raiser = find; }

cudaError_t cudaMalloc(void** pointer, size_t size) {
  const cudaError_t error = allocate(pointer, size, cudaMemoryTypeDevice);
  if (error && find_raiser && is_torchs_allocator(__builtin_return_address(0))) {
    cudaGetLastError();  // torch's allocator checks that none is pending.
    if (const Raiser raise = find_raiser()) raise(size);
  }
  return error ? fail(error) : error;
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) {
  return allocate(pointer, size, cudaMemoryTypeHost);
}

cudaError_t cudaMallocHost(void** pointer, size_t size) { return cudaHostAlloc(pointer, size, 0); }

cudaError_t cudaFree(void* pointer) { return release(pointer); }

cudaError_t cudaFreeHost(void* pointer) { return release(pointer); }

cudaError_t cudaMemcpy(void* destination, const void* source, size_t size, cudaMemcpyKind) {
  const Location to = locate(destination), from = locate(source);
  if (size_t room = std::min(to.room, from.room); size > room) {
    return refuse_overrun("a copy", size, room);
  }
  if (size) std::memmove(to.bytes, from.bytes, size);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* destination, const void* source, size_t size, cudaMemcpyKind kind,
                            cudaStream_t) {
  return cudaMemcpy(destination, source, size, kind);
}

cudaError_t cudaMemset(void* destination, int value, size_t size) {
  const Location to = locate(destination);
  if (size > to.room) return refuse_overrun("a memset", size, to.room);
  if (value == 0 && to.type == cudaMemoryTypeDevice) {
    clear(to.bytes, size);
  } else if (size) {
    std::memset(to.bytes, value, size);
  }
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* destination, int value, size_t size, cudaStream_t) {
  return cudaMemset(destination, value, size);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  // Only the fields that every CUDA release has: the caller's struct may be the shorter one.
  void* address = const_cast<void*>(pointer);
  attributes->type = locate(pointer).type;
  attributes->device = 0;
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
