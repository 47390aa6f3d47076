// Gives each thread a stack for signals, without which an overflow of its own leaves no record.
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>

#include "crash_recorder.h"

extern void __asan_init(void) __attribute__((weak));  // it brings and frees signal stacks itself

struct Start {
  void* (*function)(void*);
  void* argument;
};

static void drop_signal_stack(void* unused) {
  (void)unused;
  sigaltstack(&(stack_t){.ss_flags = SS_DISABLE}, NULL);
}

static void* run(void* request) {
  const struct Start start = *(struct Start*)request;
  free(request);
  char room[kSignalStackBytes];  // at the far end from where the thread would overflow
  void* volatile result;
  sigaltstack(&(stack_t){.ss_sp = room, .ss_size = sizeof room}, NULL);
  pthread_cleanup_push(drop_signal_stack, NULL);
  result = start.function(start.argument);
  pthread_cleanup_pop(1);
  return result;
}

EXPORTED int pthread_create(pthread_t* thread, const pthread_attr_t* attributes,
                            void* (*function)(void*), void* argument) {
  size_t bytes = 0;
  const int is_small = attributes && pthread_attr_getstacksize(attributes, &bytes) == 0 &&
                       bytes < 16 * kSignalStackBytes;
  struct Start* start = is_small || __asan_init ? NULL : malloc(sizeof *start);
  if (!start) return NEXT(pthread_create)(thread, attributes, function, argument);
  *start = (struct Start){function, argument};
  const int status = NEXT(pthread_create)(thread, attributes, run, start);
  if (status) free(start);
  return status;
}
