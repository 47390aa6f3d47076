#include "log.h"

#include <utility>

namespace guard {
namespace {

thread_local cudaError_t last_error = cudaSuccess;

// State is leaked throughout: other libraries call in before and after static objects live.
std::string& pending() {
  static auto* text = new std::string;
  return *text;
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

cudaError_t fail(cudaError_t error) { return last_error = error; }

}  // namespace guard

extern "C" {

const char* guard_take_log() {
  thread_local std::string taken;
  auto held = guard::lock();
  taken = std::exchange(guard::pending(), {});
  return taken.c_str();
}

int guard_unmodelled(const char* call) {
  guard::append_to_log(guard::join("\t", "unmodelled", call));
  // The runtime and the driver give "not supported" the same number.
  return guard::fail(cudaErrorNotSupported);
}

cudaError_t cudaGetLastError() { return std::exchange(guard::last_error, cudaSuccess); }

cudaError_t cudaPeekAtLastError() { return guard::last_error; }
}
