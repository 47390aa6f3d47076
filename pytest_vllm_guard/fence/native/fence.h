// A library preloaded into every process that works on a user's deployment. It refuses each
// connection and each write that is not known to be ours. ../folder.py describes its state.
#pragma once

#include <dlfcn.h>
#include <stdbool.h>
#include <stddef.h>

#define EXPORTED __attribute__((visibility("default")))

// Finds the function that ours replaces. Another library may call it before our constructor runs.
#define NEXT(name)                                                \
  ({                                                              \
    static __typeof__(&name) next;                                \
    if (!next) next = (__typeof__(&name))dlsym(RTLD_NEXT, #name); \
    next;                                                         \
  })

bool is_fenced(void);

// Whether the most specific rule for this resolved path lets us write there.
bool is_writable(const char* path);

// All processes behind one fence share these notes. The first value under a key stays.
void note(const char* kind, const char* key, const char* value);
bool recall(const char* kind, const char* key, char* value, size_t size);

// Notes a refusal, sets errno, and returns false.
bool refuse(const char* kind, const char* what, int error);

// Whether a socket with this path may be made or contacted.
bool may_use_socket(const char* path, bool is_made);
