// NCCL, whose header is not part of the CUDA toolkit. With one rank a collective is a copy. Where
// the others are absent, it is counted as a launch and moves nothing. Where they are real,
// ranks/moving.py does its work.
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstring>
#include <iterator>
#include <map>
#include <utility>
#include <vector>

#include "allocations.h"
#include "allowance.h"
#include "capture.h"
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
  int rank = 0;
  bool is_connected = false;
};

// As in ranks/moving.py. The peer of a collective is its root.
struct Call {
  const char *name, *communicator;
  int rank, ranks;
  const void* from = nullptr;
  void* to = nullptr;
  size_t read = 0, written = 0;
  unsigned type = 0, reduction = 0;
  int peer = -1;
};

using Mover = void (*)(const Call* calls, int count);
Mover mover = nullptr;

// The calls of a group begin together, at its end.
thread_local int open_groups = 0;
thread_local std::vector<Call> grouped;
thread_local cudaStream_t grouped_stream;

// Returns where the CPU has these bytes. They may be null if there are none.
char* bytes_at(const Call& call, const void* address, size_t size) {
  const Location found = locate(address);
  if (!size || (found.type != cudaMemoryTypeUnregistered && found.room >= size)) return found.bytes;
  refuse(cudaErrorInvalidValue, call.name, " of ", size, " bytes that are not allocated");
  return nullptr;
}

Status move(std::vector<Call> calls) {
  for (Call& call : calls) {
    call.from = bytes_at(call, call.from, call.read);
    call.to = bytes_at(call, call.to, call.written);
    if ((call.read && !call.from) || (call.written && !call.to)) return kCudaError;
  }
  if (!mover) return unmodelled("NCCL among several ranks, without torch");
  mover(calls.data(), calls.size());
  return kSuccess;
}

Status begin_grouped() {
  if (open_groups || grouped.empty()) return kSuccess;
  if (!is_capturing(grouped_stream)) return move(std::exchange(grouped, {}));
  add_to_replay([calls = std::exchange(grouped, {})] { move(calls); });
  return kSuccess;
}

using Watcher = void (*)(const char* group, const char* operation, size_t bytes);
Watcher watcher = nullptr;

// Every call among several ranks passes here, whether it is NCCL's or torch's. The first that uses
// NCCL's buffers allocates them.
Status enter(Communicator& group, const char* operation, size_t bytes, size_t buffers) {
  if (watcher) watcher(group.name.c_str(), operation, bytes);
  if (!buffers || std::exchange(group.is_connected, true)) return kSuccess;
  return allow_for(buffers) ? kSuccess : kCudaError;
}

// A call reads and writes so many times its count of elements.
struct Extent {
  int read, written;
};

Status collective(const char* call, const void* from, void* to, size_t count, Extent times,
                  unsigned type, unsigned reduction, int peer, Communicator* peers,
                  cudaStream_t stream) {
  if (type >= std::size(kElementSizes) || reduction >= kBuiltInReductions) {
    return unmodelled("this data type or reduction of NCCL");
  }
  const size_t size = count * kElementSizes[type];
  if (peers->ranks == 1) {
    if (!times.read || !times.written) return unmodelled(call);
    return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, stream) ? kCudaError : kSuccess;
  }
  if (enter(*peers, call, size, rates().connections)) return kCudaError;
  const bool was_muted = std::exchange(is_muted, is_muted || policy().has_real_ranks);
  const cudaError_t error = launch_machine_code(call, stream);
  is_muted = was_muted;
  if (error || !policy().has_real_ranks) return error ? kCudaError : kSuccess;
  grouped.push_back({call, peers->name.c_str(), peers->rank, peers->ranks, from, to,
                     times.read * size, times.written * size, type, reduction, peer});
  grouped_stream = stream;
  return begin_grouped();
}

}  // namespace

extern "C" {

void guard_move_with(Mover function) { mover = function; }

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

Status ncclCommInitRank(Communicator** communicator, int ranks, UniqueId id, int rank) {
  *communicator = new Communicator{{id.bytes, strnlen(id.bytes, sizeof id.bytes)}, ranks, rank};
  if (ranks == 1) return kSuccess;
  if (!policy().has_ranks) return unmodelled("an NCCL communicator of several ranks");
  if (!allow_for(rates().communicator)) return kCudaError;
  if (!policy().has_real_ranks) return kSuccess;
  return move({{__func__, (*communicator)->name.c_str(), rank, ranks}});
}

Status ncclCommInitRankConfig(Communicator** communicator, int ranks, UniqueId id, int rank) {
  return ncclCommInitRank(communicator, ranks, id, rank);
}

Status ncclCommGetAsyncError(void*, Status* error) { return *error = kSuccess; }

Status ncclCommCount(const Communicator* peers, int* ranks) {
  *ranks = peers->ranks;
  return kSuccess;
}

Status ncclCommUserRank(const Communicator* peers, int* rank) {
  *rank = peers->rank;
  return kSuccess;
}

Status ncclGroupStart() {
  ++open_groups;
  return kSuccess;
}

Status ncclGroupEnd() {
  if (!open_groups) return kInvalidUsage;
  --open_groups;
  return begin_grouped();
}

Status ncclAllGather(const void* from, void* to, size_t count, unsigned type, Communicator* peers,
                     cudaStream_t stream) {
  return collective(__func__, from, to, count, {1, peers->ranks}, type, 0, -1, peers, stream);
}

Status ncclAlltoAll(const void* from, void* to, size_t count, unsigned type, Communicator* peers,
                    cudaStream_t stream) {
  const Extent times = {peers->ranks, peers->ranks};
  return collective(__func__, from, to, count, times, type, 0, -1, peers, stream);
}

Status ncclAllReduce(const void* from, void* to, size_t count, unsigned type, unsigned reduction,
                     Communicator* peers, cudaStream_t stream) {
  return collective(__func__, from, to, count, {1, 1}, type, reduction, -1, peers, stream);
}

Status ncclReduceScatter(const void* from, void* to, size_t count, unsigned type,
                         unsigned reduction, Communicator* peers, cudaStream_t stream) {
  const Extent times = {peers->ranks, 1};
  return collective(__func__, from, to, count, times, type, reduction, -1, peers, stream);
}

Status ncclReduce(const void* from, void* to, size_t count, unsigned type, unsigned reduction,
                  int root, Communicator* peers, cudaStream_t stream) {
  const Extent times = {1, peers->rank == root};
  return collective(__func__, from, to, count, times, type, reduction, root, peers, stream);
}

Status ncclBroadcast(const void* from, void* to, size_t count, unsigned type, int root,
                     Communicator* peers, cudaStream_t stream) {
  const Extent times = {peers->rank == root, 1};
  return collective(__func__, from, to, count, times, type, 0, root, peers, stream);
}

Status ncclBcast(void* buffer, size_t count, unsigned type, int root, Communicator* peers,
                 cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, peers, stream);
}

Status ncclSend(const void* from, size_t count, unsigned type, int peer, Communicator* peers,
                cudaStream_t stream) {
  return collective(__func__, from, nullptr, count, {1, 0}, type, 0, peer, peers, stream);
}

Status ncclRecv(void* to, size_t count, unsigned type, int peer, Communicator* peers,
                cudaStream_t stream) {
  return collective(__func__, nullptr, to, count, {0, 1}, type, 0, peer, peers, stream);
}
}
