// Real native faults. No Python source has a `site_` name, so one in a report was read from here.
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <stdexcept>

#define SITE extern "C" __attribute__((noinline))

volatile int zero = 0;

SITE int site_divide() { return 12 / zero; }
SITE int site_null() { return *reinterpret_cast<volatile int*>(zero); }
SITE int site_abort() { abort(); }
SITE int site_exit() { exit(3); }
SITE int site_trap() { __builtin_trap(); }
SITE int site_overflow() { return zero ? 0 : site_overflow() + 1; }
SITE int site_print() { return printf("from C's buffer\n"); }

SITE int site_unbacked() {
  return *static_cast<volatile int*>(mmap(nullptr, 8, PROT_READ, MAP_SHARED, fileno(tmpfile()), 0));
}

SITE int site_spin() {
  while (!zero) {
  }
  return 0;
}

SITE int site_deadlock() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  return pthread_mutex_lock(&mutex) + pthread_mutex_lock(&mutex);
}

namespace kernels {
template <int kTile>
int site_throw(const char* text) {
  throw std::runtime_error(text);
}
}  // namespace kernels

extern "C" int uncaught() { return kernels::site_throw<16>("nobody catches this"); }

extern "C" int in_a_thread(void* (*function)(void*)) {
  pthread_t thread;
  pthread_create(&thread, nullptr, function, nullptr);
  return pthread_join(thread, nullptr);
}

int main() { return site_divide(); }
