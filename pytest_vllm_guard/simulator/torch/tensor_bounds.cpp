// Compiled against the installed torch. It tells the stand-in of each tensor that the caching
// allocator hands out, and leaves a gap behind it, so that an overrun never reaches the next one.
#include <c10/cuda/CUDACachingAllocator.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

namespace {

constexpr size_t kGap = 512;

using Allocate = c10::DataPtr (*)(c10::Allocator*, size_t);
using Note = void (*)(void* address, size_t size);

Allocate allocate;
Note note;

c10::DataPtr allocate_and_note(c10::Allocator* allocator, size_t size) {
  c10::DataPtr memory = allocate(allocator, size ? size + kGap : 0);
  if (size) note(memory.get(), size);
  return memory;
}

// By the Itanium ABI, a pointer to a virtual member holds its offset in the table, plus 0 or 1.
size_t slot_of_allocate() {
  const auto member = &c10::Allocator::allocate;
  size_t offset;
  std::memcpy(&offset, &member, sizeof offset);
  return offset / sizeof(Allocate);
}

}  // namespace

// torch has no hook that may change a size, and a subclass would differ for each of its releases.
extern "C" void guard_follow_tensors(Note noting) {
  c10::Allocator* allocator = c10::cuda::CUDACachingAllocator::get();
  Allocate* slot = *reinterpret_cast<Allocate**>(allocator) + slot_of_allocate();
  const uintptr_t page = sysconf(_SC_PAGESIZE);
  mprotect(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(slot) / page * page), page,
           PROT_READ | PROT_WRITE);
  note = noting;
  allocate = std::exchange(*slot, allocate_and_note);
}
