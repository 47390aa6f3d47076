// Notes where a test process was when it exited early, as by exit(1) or os._exit(0).
#include <dlfcn.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "crash_recorder.h"

static pid_t must_not_exit;

// Passing 0 turns the recording of exits off.
EXPORTED void guard_record_exit_of(pid_t process) { must_not_exit = process; }

static void record_exit(void) {
  if (must_not_exit == getpid()) {
    must_not_exit = 0;
    record_self("exited", &(siginfo_t){0});
  }
}

EXPORTED void exit(int status) {
  record_exit();
  NEXT(exit)(status);
  __builtin_unreachable();
}

// This runs after vfork and in signal handlers, where the real function cannot be looked up.
EXPORTED void _exit(int status) {
  record_exit();
  for (;;) syscall(SYS_exit_group, status);
}
