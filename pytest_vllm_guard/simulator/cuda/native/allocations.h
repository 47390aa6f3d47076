// The simulated GPU's memory, for the other parts of the stand-in.
#pragma once

#include <cuda_runtime_api.h>

#include <vector>

#include "../../ptx/executor.h"

namespace guard {

// The memory that a kernel may touch.
std::vector<ptx::Region> allocated_regions();

// Adds an allocation's tensors, or the whole of it if none has been noted there.
void add_tensors_of(ptx::Region allocation, std::vector<ptx::Region>& regions);
bool take_write_to_a_gap();
void remove_gaps(std::vector<ptx::Region>& regions);
void forget_tensors(uint64_t address, uint64_t size);

// Takes device memory, or returns false if too little is left.
bool charge(size_t size);
void refund(size_t size);

// Takes device addresses, and no memory. release gives them back.
cudaError_t reserve(void** pointer, size_t size, size_t alignment);
cudaError_t release(void* pointer);

struct Location {
  char* bytes;
  size_t room;
  cudaMemoryType type;
  const char* start = nullptr;
  int device = 0;
};

Location locate(const void* pointer);

// While kernels are executed, fills the bytes so that a read before any write shows.
void spoil_new_memory(char* bytes, size_t size);

// Zeroes the bytes behind device memory, and hands its whole pages back.
void clear(char* bytes, size_t size);

}  // namespace guard

extern "C" void guard_withhold(uint64_t address, uint64_t size);
