// NCCL, whose header is not part of the CUDA toolkit. With one rank a collective is a copy. Where
// the others are absent, it is counted as a launch and moves nothing.
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstring>
#include <iterator>
#include <map>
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
  std::string name;  // Each of its ranks has the same one.
  int ranks = 0;     // Only NCCL's own calls need it.
  bool is_connected = false;
};

using Watcher = void (*)(const char* group, const char* operation, size_t bytes);
Watcher watcher = nullptr;

// Every call among several ranks passes here, whether it is NCCL's or torch's. The first that uses
// NCCL's buffers allocates them.
Status enter(Communicator& group, const char* operation, size_t bytes, size_t buffers) {
  if (watcher) watcher(group.name.c_str(), operation, bytes);
  if (!buffers || std::exchange(group.is_connected, true)) return kSuccess;
  return allow_for(buffers) ? kSuccess : kCudaError;
}

Status collective(const char* call, const void* from, void* to, size_t count, unsigned type,
                  unsigned reduction, Communicator* peers, cudaStream_t stream) {
  if (type >= std::size(kElementSizes) || reduction >= kBuiltInReductions) {
    return unmodelled("this data type or reduction of NCCL");
  }
  const size_t size = count * kElementSizes[type];
  if (peers->ranks == 1) {
    return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream) ? kCudaError : kSuccess;
  }
  const bool failed =
      enter(*peers, call, size, rates().connections) || launch_machine_code(call, stream);
  return failed ? kCudaError : kSuccess;
}

Status with_a_peer(const char* call, size_t count, unsigned type, Communicator* peers,
                   cudaStream_t stream) {
  if (peers->ranks == 1) return unmodelled(call);
  return collective(call, nullptr, nullptr, count, type, 0, peers, stream);
}

}  // namespace

extern "C" {

void guard_watch_collectives(Watcher function) { watcher = function; }

// torch makes a communicator of its own for each group, when the GPU first uses it.
Status guard_enter_collective(const char* name, const char* operation, size_t bytes, int connects) {
  static auto* groups = new std::map<std::string, Communicator>;
  auto held = lock();
  Communicator& group = groups->try_emplace(name, Communicator{name}).first->second;
  held.unlock();
  return enter(group, operation, bytes, connects ? rates().communicator + rates().connections : 0);
}

const char* ncclGetErrorString(Status status) {
  return status == kCudaError ? "unhandled cuda error" : "invalid usage";
}

const char* ncclGetLastError() { return ""; }

Status ncclGetUniqueId(UniqueId* id) {
  static std::atomic<int> count = 0;
  *id = {};
  std::snprintf(id->bytes, sizeof id->bytes, "nccl %d.%d", getpid(), ++count);
  return kSuccess;
}

Status ncclCommInitRank(Communicator** communicator, int ranks, UniqueId id, int) {
  *communicator = new Communicator{{id.bytes, strnlen(id.bytes, sizeof id.bytes)}, ranks};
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

Status ncclSend(const void*, size_t count, unsigned type, int, Communicator* peers,
                cudaStream_t stream) {
  return with_a_peer(__func__, count, type, peers, stream);
}

Status ncclRecv(void*, size_t count, unsigned type, int, Communicator* peers, cudaStream_t stream) {
  return with_a_peer(__func__, count, type, peers, stream);
}
}
