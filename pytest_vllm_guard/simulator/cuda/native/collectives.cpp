// NCCL, whose header is not part of the CUDA toolkit. With one rank a collective is a copy. Only a
// rehearsal may have more, and there it is counted as a launch and moves nothing.
#include <cstring>
#include <iterator>
#include <utility>

#include "allowance.h"
#include "kernels.h"
#include "log.h"
#include "profile.h"

using namespace guard;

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

struct Communicator {
  int ranks;
  bool is_connected = false;
};

Status launch_among(Communicator* peers, const char* call, cudaStream_t stream) {
  // NCCL allocates the buffers between two ranks when it first needs them.
  if (!std::exchange(peers->is_connected, true) && !allow_for(rates().connections)) {
    return kCudaError;
  }
  return launch_machine_code(call, stream) ? kCudaError : kSuccess;
}

Status collective(const char* call, const void* from, void* to, size_t count, unsigned type,
                  unsigned reduction, Communicator* peers, cudaStream_t stream) {
  if (type >= std::size(kElementSizes) || reduction >= kBuiltInReductions) {
    return unmodelled("this data type or reduction of NCCL");
  }
  if (peers->ranks > 1) return launch_among(peers, call, stream);
  const size_t size = count * kElementSizes[type];
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream) ? kCudaError : kSuccess;
}

}  // namespace

extern "C" {

const char* ncclGetErrorString(Status status) {
  return status == kCudaError ? "unhandled cuda error" : "invalid usage";
}

const char* ncclGetLastError() { return ""; }

Status ncclGetUniqueId(UniqueId* id) {
  *id = {};
  return kSuccess;
}

Status ncclCommInitRank(Communicator** communicator, int ranks, UniqueId, int) {
  *communicator = new Communicator{ranks};
  if (ranks == 1) return kSuccess;
  if (!policy().has_absent_ranks) return unmodelled("an NCCL communicator of several ranks");
  return allow_for(rates().communicator) ? kSuccess : kCudaError;
}

Status ncclCommInitRankConfig(Communicator** communicator, int ranks, UniqueId id, int rank) {
  return ncclCommInitRank(communicator, ranks, id, rank);
}

Status ncclCommGetAsyncError(void*, Status* error) { return *error = kSuccess; }

Status ncclAllGather(const void* from, void* to, size_t count, unsigned type, Communicator* peers,
                     cudaStream_t stream) {
  return collective(__func__, from, to, count, type, 0, peers, stream);
}

Status ncclAllReduce(const void* from, void* to, size_t count, unsigned type, unsigned reduction,
                     Communicator* peers, cudaStream_t stream) {
  return collective(__func__, from, to, count, type, reduction, peers, stream);
}

Status ncclReduceScatter(const void* from, void* to, size_t count, unsigned type,
                         unsigned reduction, Communicator* peers, cudaStream_t stream) {
  return collective(__func__, from, to, count, type, reduction, peers, stream);
}

Status ncclReduce(const void* from, void* to, size_t count, unsigned type, unsigned reduction, int,
                  Communicator* peers, cudaStream_t stream) {
  return collective(__func__, from, to, count, type, reduction, peers, stream);
}

Status ncclBroadcast(const void* from, void* to, size_t count, unsigned type, int,
                     Communicator* peers, cudaStream_t stream) {
  return collective(__func__, from, to, count, type, 0, peers, stream);
}

Status ncclBcast(void* buffer, size_t count, unsigned type, int root, Communicator* peers,
                 cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, peers, stream);
}

Status ncclSend(const void*, size_t, unsigned, int, Communicator* peers, cudaStream_t stream) {
  return peers->ranks > 1 ? launch_among(peers, __func__, stream) : unmodelled(__func__);
}

Status ncclRecv(void*, size_t, unsigned, int, Communicator* peers, cudaStream_t stream) {
  return peers->ranks > 1 ? launch_among(peers, __func__, stream) : unmodelled(__func__);
}
}
