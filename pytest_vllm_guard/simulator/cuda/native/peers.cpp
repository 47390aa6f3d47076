// Memory that ranks share, and the flags by which their streams wait for one another.
#include "peers.h"

#include <unistd.h>

#include <cstring>
#include <map>
#include <optional>

#include "allocations.h"
#include "capture.h"
#include "driver.h"
#include "log.h"
#include "profile.h"

namespace guard {
namespace {

struct SharedMemory {
  void* pointer;
  size_t size;
  pid_t owner;
};

// As in ranks/writes.py. A rank sees what others wrote to it only when it waits for a flag.
using Sender = void (*)(pid_t owner, void* address, const char* bytes, size_t size);
using Receiver = bool (*)();
Sender send_write = nullptr;
Receiver receive_write = nullptr;

// By the start of each allocation here. Those that this process has shared name it as their owner.
std::map<const char*, SharedMemory>& shared_memory() {
  static auto* known = new std::map<const char*, SharedMemory>;
  return *known;
}

std::optional<SharedMemory> shared_at(const void* pointer) {
  auto held = lock();
  if (shared_memory().empty()) return {};
  const auto found = shared_memory().find(locate(pointer).start);
  return found == shared_memory().end() ? std::nullopt : std::optional(found->second);
}

void note_shared(const void* pointer, const SharedMemory& shared) {
  auto held = lock();
  if (policy().has_real_ranks) shared_memory()[locate(pointer).start] = shared;
}

// With absent ranks a flag has nothing to order, so only its address is checked.
CUresult use_flag(const char* call, CUstream stream, void* flag, const Work& work) {
  if (!policy().has_ranks) return driver_gap(call);
  const Location found = locate(flag);
  if (found.type == cudaMemoryTypeUnregistered || found.room < sizeof(cuuint64_t)) {
    return driver_refusal(cudaErrorInvalidValue, call, " on memory that is not allocated");
  }
  if (policy().has_real_ranks) is_captured(stream) ? add_to_replay(work) : work();
  return CUDA_SUCCESS;
}

void wait_for(void* flag, cuuint64_t value, unsigned how) {
  const auto is_set = [=] {
    const auto ahead =
        static_cast<int64_t>(*reinterpret_cast<uint64_t*>(locate(flag).bytes) - value);
    return how == CU_STREAM_WAIT_VALUE_EQ ? !ahead : ahead >= 0;
  };
  const auto shared = shared_at(flag);
  const bool may_come = receive_write && shared && shared->owner == getpid();
  if (how > CU_STREAM_WAIT_VALUE_EQ || !(is_set() || may_come)) {
    guard_unmodelled_elsewhere("this wait of a stream for a flag");
    return;
  }
  while (!is_set() && receive_write()) continue;
}

}  // namespace

void pass_on_write(const void* destination, size_t size) {
  if (const auto shared = shared_at(destination); shared && shared->owner != getpid()) {
    const Location to = locate(destination);
    const size_t offset = static_cast<const char*>(destination) - to.start;
    send_write(shared->owner, static_cast<char*>(shared->pointer) + offset, to.bytes, size);
  }
}

void doubt_read(const void* source) {
  if (const auto shared = shared_at(source); shared && shared->owner != getpid()) {
    guard_unmodelled_elsewhere("a copy from another rank's memory");
  }
}

}  // namespace guard

using namespace guard;

extern "C" {

void guard_pass_writes_with(Sender send, Receiver receive) {
  send_write = send;
  receive_write = receive;
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* pointer) {
  if (!policy().has_ranks) return static_cast<cudaError_t>(guard_unmodelled(__func__));
  const SharedMemory shared = {pointer, locate(pointer).room, getpid()};
  note_shared(pointer, shared);
  *handle = {};
  std::memcpy(handle, &shared, sizeof shared);
  return cudaSuccess;
}

// An absent rank's memory is this rank's own. Another process's has its size, and no data.
cudaError_t cudaIpcOpenMemHandle(void** pointer, cudaIpcMemHandle_t handle, unsigned) {
  if (!policy().has_ranks) return static_cast<cudaError_t>(guard_unmodelled(__func__));
  SharedMemory shared;
  std::memcpy(&shared, &handle, sizeof shared);
  *pointer = shared.pointer;
  if (shared.owner == getpid()) return cudaSuccess;
  if (const cudaError_t error = reserve(pointer, shared.size, getpagesize())) return error;
  note_shared(*pointer, shared);
  if (policy().has_real_ranks) guard_withhold(reinterpret_cast<uint64_t>(*pointer), shared.size);
  return cudaSuccess;
}

CUresult cuStreamWaitValue64(CUstream stream, CUdeviceptr address, cuuint64_t value, unsigned how) {
  void* flag = reinterpret_cast<void*>(address);
  return use_flag("cuStreamWaitValue64", stream, flag, [=] { wait_for(flag, value, how); });
}

CUresult cuStreamWriteValue64(CUstream stream, CUdeviceptr address, cuuint64_t value, unsigned) {
  void* flag = reinterpret_cast<void*>(address);
  return use_flag("cuStreamWriteValue64", stream, flag, [=] {
    std::memcpy(locate(flag).bytes, &value, sizeof value);
    pass_on_write(flag, sizeof value);
  });
}
}
