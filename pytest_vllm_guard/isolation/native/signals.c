// Replaces the default action of fatal signals. A program that asks is told SIG_DFL, and one
// that sets SIG_DFL gets us back, so its own handlers work as before and may chain to us.
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "crash_recorder.h"

static const int kFatal[] = {SIGABRT, SIGALRM, SIGBUS,  SIGFPE,  SIGHUP,  SIGILL,  SIGQUIT,
                             SIGSEGV, SIGSYS,  SIGTERM, SIGTRAP, SIGUSR1, SIGUSR2, SIGXCPU};
enum { kFatalCount = sizeof kFatal / sizeof *kFatal, kPatienceSeconds = 5 };

static bool is_fatal(int number) {
  for (int i = 0; i < kFatalCount; ++i) {
    if (kFatal[i] == number) return true;
  }
  return false;
}

static bool happens_again(const siginfo_t* info) {
  const int number = info->si_signo;
  return info->si_code > 0 &&
         (number == SIGSEGV || number == SIGBUS || number == SIGFPE || number == SIGILL);
}

static void restore_default(int number) {
  const struct sigaction fatal = {.sa_handler = SIG_DFL};
  NEXT(sigaction)(number, &fatal, NULL);
}

static void on_fatal_signal(int number, siginfo_t* info, void* context) {
  (void)context;
  static atomic_int dying_process, dying_thread, first_number;
  const int thread = syscall(SYS_gettid);
  if (atomic_exchange(&dying_process, getpid()) == getpid()) {
    // Another thread is writing the record, or writing it faulted. The first signal counts.
    if (thread != dying_thread) sleep(kPatienceSeconds);
    restore_default(first_number);
    raise(first_number);
    return;
  }
  dying_thread = thread;
  first_number = number;
  record_self("died", info);
  restore_default(number);
  // Faulting again, rather than raising, keeps the kernel's own log line.
  if (!happens_again(info)) raise(number);
}

static void on_stacks_signal(int number, siginfo_t* info, void* context) {
  (void)number, (void)context;
  record_self("stacks", info);
}

static const struct sigaction kRecorder = {.sa_sigaction = on_fatal_signal,
                                           .sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER};

EXPORTED int sigaction(int number, const struct sigaction* wanted, struct sigaction* previous) {
  const bool ours = wanted && wanted->sa_handler == SIG_DFL && is_fatal(number);
  const int status = NEXT(sigaction)(number, ours ? &kRecorder : wanted, previous);
  if (status == 0 && previous &&
      (previous->sa_sigaction == on_fatal_signal || previous->sa_sigaction == on_stacks_signal)) {
    *previous = (struct sigaction){.sa_handler = SIG_DFL};
  }
  return status;
}

EXPORTED sighandler_t signal(int number, sighandler_t handler) {
  if (!is_fatal(number) || handler == SIG_ERR) return NEXT(signal)(number, handler);
  struct sigaction wanted = {.sa_handler = handler, .sa_flags = SA_RESTART}, previous;
  return sigaction(number, &wanted, &previous) ? SIG_ERR : previous.sa_handler;
}

__attribute__((constructor)) static void install(void) {
  static char room[kSignalStackBytes];
  stack_t stack;
  if (sigaltstack(NULL, &stack) == 0 && stack.ss_flags & SS_DISABLE) {
    sigaltstack(&(stack_t){.ss_sp = room, .ss_size = sizeof room}, NULL);
  }
  for (int i = 0; i < kFatalCount; ++i) {
    struct sigaction current;
    if (sigaction(kFatal[i], NULL, &current) == 0 && current.sa_handler == SIG_DFL) {
      sigaction(kFatal[i], &current, NULL);
    }
  }
  restore_default(STACKS_SIGNAL);  // also looks up the real sigaction, which a handler cannot
  const struct sigaction stacks = {.sa_sigaction = on_stacks_signal,
                                   .sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART};
  sigaction(STACKS_SIGNAL, &stacks, NULL);
}
