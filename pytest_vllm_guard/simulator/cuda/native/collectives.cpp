// NCCL for a communicator of one rank. Its header is not part of the CUDA toolkit.
#include <cstring>
#include <iterator>

#include "log.h"

namespace {

enum Status { kSuccess = 0, kCudaError = 1, kInvalidUsage = 5 };

struct UniqueId {
  char bytes[128];
};

// By ncclDataType_t.
constexpr size_t kElementSizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
constexpr unsigned kBuiltInReductions = 5;

Status unmodelled(const char* what) {
  guard_unmodelled(what);
  return kInvalidUsage;
}

Status copy(const void* from, void* to, size_t count, unsigned type, unsigned reduction = 0) {
  if (type >= std::size(kElementSizes) || reduction >= kBuiltInReductions) {
    return unmodelled("this data type or reduction of NCCL");
  }
  return cudaMemcpy(to, from, count * kElementSizes[type], cudaMemcpyDefault) ? kCudaError
                                                                              : kSuccess;
}

}  // namespace

extern "C" {

Status ncclGetUniqueId(UniqueId* id) {
  *id = {};
  return kSuccess;
}

Status ncclCommInitRank(void** communicator, int ranks, UniqueId, int) {
  static char anything;
  *communicator = &anything;
  return ranks == 1 ? kSuccess : unmodelled("an NCCL communicator of several ranks");
}

Status ncclCommInitRankConfig(void** communicator, int ranks, UniqueId id, int rank) {
  return ncclCommInitRank(communicator, ranks, id, rank);
}

Status ncclCommGetAsyncError(void*, Status* error) { return *error = kSuccess; }

Status ncclAllGather(const void* from, void* to, size_t count, unsigned type) {
  return copy(from, to, count, type);
}

Status ncclAllReduce(const void* from, void* to, size_t count, unsigned type, unsigned reduction) {
  return copy(from, to, count, type, reduction);
}

Status ncclReduceScatter(const void* from, void* to, size_t count, unsigned type,
                         unsigned reduction) {
  return copy(from, to, count, type, reduction);
}

Status ncclBroadcast(const void* from, void* to, size_t count, unsigned type) {
  return copy(from, to, count, type);
}

Status ncclBcast(void* buffer, size_t count, unsigned type) {
  return copy(buffer, buffer, count, type);
}
}
