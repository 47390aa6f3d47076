// Compiled against the installed torch when the simulated GPU first runs out of memory.
#include <c10/cuda/CUDACachingAllocator.h>

namespace allocator = c10::cuda::CUDACachingAllocator;

// Repeats a failed request through torch's caching allocator, which then throws its own error.
extern "C" void guard_raise_out_of_memory(size_t size) {
  if (allocator::isEnabled()) return;  // The request came from there.
  struct Caching {
    Caching() { allocator::enable(true); }
    ~Caching() { allocator::enable(false); }
  } caching;
  allocator::raw_delete(allocator::raw_alloc(size));
}
