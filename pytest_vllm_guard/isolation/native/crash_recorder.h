// A library preloaded into every isolated process. It writes down how each one died, in files
// that ../records.py reads, and otherwise leaves the process as it would have been.
#pragma once

#include <signal.h>
#include <sys/types.h>

// We use real-time signals, since programs under test use SIGUSR1 and SIGUSR2.
#define STACKS_SIGNAL (SIGRTMIN + 7)
#define PYTHON_STACKS_SIGNAL (SIGRTMIN + 8)

#define EXPORTED __attribute__((visibility("default")))

// Finds the function that ours replaces. Another library may call it before our constructor runs.
#define NEXT(name)                                                \
  ({                                                              \
    static __typeof__(&name) next;                                \
    if (!next) next = (__typeof__(&name))dlsym(RTLD_NEXT, #name); \
    next;                                                         \
  })

enum { kSignalStackBytes = 64 << 10 };

// Both are safe in a signal handler, and keep errno.
void record_self(const char* kind, const siginfo_t* signal_info);
void record_reaped(pid_t child, int signal_number);
