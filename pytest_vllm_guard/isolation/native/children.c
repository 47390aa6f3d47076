// Records a child's fatal signal when its parent reaps it. Nothing else tells us of a SIGKILL.
#include <dlfcn.h>
#include <stddef.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "crash_recorder.h"

EXPORTED pid_t wait4(pid_t wanted, int* status, int options, struct rusage* usage) {
  int seen = 0;
  const pid_t child = NEXT(wait4)(wanted, &seen, options, usage);
  if (child > 0) {
    if (status) *status = seen;
    if (WIFSIGNALED(seen)) record_reaped(child, WTERMSIG(seen));
  }
  return child;
}

EXPORTED pid_t wait3(int* status, int options, struct rusage* usage) {
  return wait4(-1, status, options, usage);
}

EXPORTED pid_t waitpid(pid_t wanted, int* status, int options) {
  return wait4(wanted, status, options, NULL);
}

EXPORTED pid_t wait(int* status) { return wait4(-1, status, 0, NULL); }

EXPORTED int waitid(idtype_t type, id_t wanted, siginfo_t* info, int options) {
  const int status = NEXT(waitid)(type, wanted, info, options);
  if (status == 0 && info && info->si_pid &&
      (info->si_code == CLD_KILLED || info->si_code == CLD_DUMPED)) {
    record_reaped(info->si_pid, info->si_status);
  }
  return status;
}

// Programs reap in their SIGCHLD handlers, where looking up the real function is not safe.
__attribute__((constructor)) static void look_up(void) { wait4(-1, NULL, -1, NULL); }
