// Lets the host import libraries that initialise CUDA, and still fork its executors.
//
// The stand-in survives a fork, but torch registers a handler that forbids CUDA in the child. It is
// held back here until an executor asks for it, so that a test's own fork is refused as usual.
#include <dlfcn.h>

#include <vector>

#include "callers.h"

namespace {

using Handler = void (*)();

struct Registration {
  Handler child;
  void* library;
};

bool holding = false;

std::vector<Registration>& held() {
  static auto* registrations = new std::vector<Registration>;
  return *registrations;
}

bool belongs_to_torch(Handler handler) {
  return guard::lies_in("libtorch_python", reinterpret_cast<void*>(handler));
}

}  // namespace

extern "C" {

// What pthread_atfork calls in glibc.
int __register_atfork(Handler prepare, Handler parent, Handler child, void* library) {
  if (holding && !prepare && !parent && belongs_to_torch(child)) {
    held().push_back({child, library});
    return 0;
  }
  auto real = reinterpret_cast<decltype(&__register_atfork)>(dlsym(RTLD_NEXT, "__register_atfork"));
  return real(prepare, parent, child, library);
}

void guard_hold_fork_handlers() { holding = true; }

void guard_release_fork_handlers() {
  holding = false;
  for (const auto& [child, library] : held()) __register_atfork(nullptr, nullptr, child, library);
  held().clear();
}
}
