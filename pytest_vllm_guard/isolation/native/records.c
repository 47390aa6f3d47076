// Writes the records. Buffers are small, as Python gives its signal handlers a small stack.
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
#include <unwind.h>

#include "crash_recorder.h"

enum { kMostFrames = 128, kBufferBytes = 1024 };

static char folder[kBufferBytes - 64];
static long supervisor;

// Where Yama lets only ancestors trace, this lets the supervisor's pystack read us.
static void allow_tracing(void) {
  const int saved = errno;
  if (supervisor) prctl(PR_SET_PTRACER, supervisor, 0, 0, 0);
  errno = saved;
}

__attribute__((constructor)) static void read_settings(void) {
  const char* setting = getenv("PYTEST_GUARD_CRASH_RECORDER");  // PID:FOLDER
  if (!setting) return;
  char* rest;
  supervisor = strtol(setting, &rest, 10);
  if (*rest == ':') snprintf(folder, sizeof folder, "%s", rest + 1);
  allow_tracing();
  pthread_atfork(NULL, NULL, allow_tracing);
}

EXPORTED void guard_stop_recording(void) { *folder = '\0'; }

static int open_record(pid_t subject, const char* kind) {
  if (!*folder) return -1;
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  char path[kBufferBytes];
  snprintf(path, sizeof path, "%s/%lld-%d.%s", folder, now.tv_sec * 1000000000LL + now.tv_nsec,
           subject, kind);
  const int opened = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
  if (opened < 0 || opened > STDERR_FILENO) return opened;
  const int moved = fcntl(opened, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
  close(opened);
  return moved;
}

__attribute__((format(printf, 2, 3))) static void say(int file, const char* format, ...) {
  char line[128];
  va_list arguments;
  va_start(arguments, format);
  const int length = vsnprintf(line, sizeof line, format, arguments);
  va_end(arguments);
  if (write(file, line, length) < 0) return;
}

static void copy(int file, const char* path) {
  char buffer[kBufferBytes];
  const int source = open(path, O_RDONLY | O_CLOEXEC);
  ssize_t count;
  while ((count = read(source, buffer, sizeof buffer)) > 0 && write(file, buffer, count) > 0) {
  }
  close(source);
}

// faulthandler was told to answer this signal on standard error, so it holds no descriptor.
static void write_python_stacks(int file) {
  struct sigaction action;
  if (sigaction(PYTHON_STACKS_SIGNAL, NULL, &action) || action.sa_flags & SA_SIGINFO) return;
  if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) return;
  const int standard_error = dup(STDERR_FILENO);
  dup2(file, STDERR_FILENO);
  action.sa_handler(PYTHON_STACKS_SIGNAL);
  if (dup2(standard_error, STDERR_FILENO) < 0) close(STDERR_FILENO);
  close(standard_error);
}

struct Walk {
  int file;
  int frames;
};

static _Unwind_Reason_Code write_frame(struct _Unwind_Context* context, void* state) {
  struct Walk* walk = state;
  int interrupted = 0;
  const unsigned long address = _Unwind_GetIPInfo(context, &interrupted);
  say(walk->file, "%lx %lx %d\n", address, (unsigned long)_Unwind_GetCFA(context), interrupted);
  return ++walk->frames < kMostFrames ? _URC_NO_REASON : _URC_END_OF_STACK;
}

void record_self(const char* kind, const siginfo_t* info) {
  const int saved = errno;
  const int file = open_record(getpid(), kind);
  if (file >= 0) {
    // The parts that read a broken process's memory, and so may fault, come last.
    say(file, "\n@@signal\n%d %d %lu %d %d", info->si_signo, info->si_code,
        (unsigned long)info->si_addr, info->si_pid, syscall(SYS_gettid) == getpid());
    say(file, "\n@@command\n");
    copy(file, "/proc/self/cmdline");
    say(file, "\n@@maps\n");
    copy(file, "/proc/self/maps");
    say(file, "\n@@python\n");
    write_python_stacks(file);
    say(file, "\n@@native\n");
    struct Walk walk = {file, 0};
    _Unwind_Backtrace(write_frame, &walk);
    say(file, "\n@@end\n");
    close(file);
  }
  errno = saved;
}

void record_reaped(pid_t child, int signal_number) {
  const int saved = errno;
  const int file = open_record(child, "reaped");
  if (file >= 0) {
    say(file, "\n@@reaped\n%d", signal_number);
    close(file);
  }
  errno = saved;
}
