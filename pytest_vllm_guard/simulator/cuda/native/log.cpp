#include "log.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <utility>

namespace guard {
namespace {

thread_local cudaError_t last_error = cudaSuccess;

// State is leaked throughout: other libraries call in before and after static objects live.
std::string& pending() {
  static auto* text = new std::string;
  return *text;
}

struct Description {
  const char *name, *text;
};

// The errors that the stand-in can return. The real runtime would ask the driver for their words.
Description describe(cudaError_t error) {
  switch (error) {
    case cudaSuccess:
      return {"cudaSuccess", "no error"};
    case cudaErrorInvalidValue:
      return {"cudaErrorInvalidValue", "invalid argument"};
    case cudaErrorMemoryAllocation:
      return {"cudaErrorMemoryAllocation", "out of memory"};
    case cudaErrorInvalidDevice:
      return {"cudaErrorInvalidDevice", "invalid device ordinal"};
    case cudaErrorSymbolNotFound:
      return {"cudaErrorSymbolNotFound", "named symbol not found"};
    case cudaErrorLaunchOutOfResources:
      return {"cudaErrorLaunchOutOfResources", "too many resources requested for launch"};
    case cudaErrorNotSupported:
      return {"cudaErrorNotSupported", "operation not supported"};
    case cudaErrorInvalidClusterSize:
      return {"cudaErrorInvalidClusterSize", "invalid cluster size"};
    case cudaErrorNoKernelImageForDevice:
      return {"cudaErrorNoKernelImageForDevice",
              "no kernel image is available for execution on the device"};
    case cudaErrorIllegalState:
      return {"cudaErrorIllegalState", "the operation cannot be performed in the present state"};
    case cudaErrorStreamCaptureUnsupported:
      return {"cudaErrorStreamCaptureUnsupported",
              "operation not permitted when stream is capturing"};
    case cudaErrorStreamCaptureInvalidated:
      return {"cudaErrorStreamCaptureInvalidated",
              "operation failed due to a previous error during capture"};
    case cudaErrorStreamCaptureUnjoined:
      return {"cudaErrorStreamCaptureUnjoined", "capturing stream has unjoined work"};
    case cudaErrorCapturedEvent:
      return {"cudaErrorCapturedEvent",
              "operation not permitted on an event last recorded in a capturing stream"};
    case cudaErrorHostMemoryAlreadyRegistered:
      return {"cudaErrorHostMemoryAlreadyRegistered",
              "part or all of the requested memory range is already mapped"};
    case cudaErrorHostMemoryNotRegistered:
      return {"cudaErrorHostMemoryNotRegistered",
              "pointer does not correspond to a registered memory region"};
    case cudaErrorCooperativeLaunchTooLarge:
      return {"cudaErrorCooperativeLaunchTooLarge", "too many blocks in cooperative launch"};
    case cudaErrorStreamCaptureUnmatched:
      return {"cudaErrorStreamCaptureUnmatched",
              "capture was not ended in the same stream as it began"};
    case cudaErrorStreamCaptureIsolation:
      return {"cudaErrorStreamCaptureIsolation",
              "dependency created on uncaptured work in another stream"};
    case cudaErrorStreamCaptureImplicit:
      return {"cudaErrorStreamCaptureImplicit",
              "operation would make the legacy stream depend on a capturing blocking stream"};
    case cudaErrorStreamCaptureWrongThread:
      return {"cudaErrorStreamCaptureWrongThread",
              "attempt to terminate a thread-local capture sequence from another thread"};
    default:
      return {"cudaErrorUnknown", "unknown error"};
  }
}

}  // namespace

std::unique_lock<std::recursive_mutex> lock() {
  static auto* mutex = new std::recursive_mutex;
  return std::unique_lock(*mutex);
}

void append_to_log(const std::string& line) {
  auto held = lock();
  pending().append(line).push_back('\n');
}

void report_problem(const std::string& line) {
  append_to_log(line);
  char* setting = std::getenv("GUARD_SIMULATED_LOG");  // PID:PATH
  if (!setting || std::strtol(setting, &setting, 10) == getpid() || *setting != ':') return;
  if (const int file = open(setting + 1, O_WRONLY | O_APPEND | O_CLOEXEC); file >= 0) {
    const std::string text = line + '\n';
    [[maybe_unused]] const ssize_t written = write(file, text.data(), text.size());
    close(file);
  }
}

cudaError_t fail(cudaError_t error) { return last_error = error; }

}  // namespace guard

extern "C" {

const char* guard_take_log() {
  thread_local std::string taken;
  auto held = guard::lock();
  taken = std::exchange(guard::pending(), {});
  return taken.c_str();
}

void guard_report_gap(const char* message) {
  guard::report_problem(guard::join("\t", "gap", message));
}

void guard_report_ranks(const char* fault) {
  guard::report_problem(guard::join("\t", "ranks", fault));
}

// For a call of the driver or a library. The driver gives "not supported" the runtime's number.
int guard_unmodelled_elsewhere(const char* call) {
  guard::report_problem(guard::join("\t", "unmodelled", call));
  return cudaErrorNotSupported;
}

int guard_unmodelled(const char* call) {
  return guard::fail(static_cast<cudaError_t>(guard_unmodelled_elsewhere(call)));
}

cudaError_t cudaGetLastError() { return std::exchange(guard::last_error, cudaSuccess); }

cudaError_t cudaPeekAtLastError() { return guard::last_error; }

const char* cudaGetErrorName(cudaError_t error) { return guard::describe(error).name; }

const char* cudaGetErrorString(cudaError_t error) { return guard::describe(error).text; }
}
