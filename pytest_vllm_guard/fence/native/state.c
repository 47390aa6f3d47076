// Reads the fence's rules, and keeps its notes. The crash recorder opens files from a signal
// handler, so nothing here allocates.
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "fence.h"

static bool is_ready;
static char folder[PATH_MAX];
static const char *rules, *end_of_rules;

// This copies the variable, as a process that changes its title overwrites its environment.
__attribute__((constructor)) static void get_ready(void) {
  if (is_ready) return;
  const char* given = getenv("GUARD_FENCE");
  if (given) {
    char path[PATH_MAX];
    snprintf(folder, sizeof folder, "%s", given);
    snprintf(path, sizeof path, "%s/rules", given);
    const int file = syscall(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC);
    const off_t size = lseek(file, 0, SEEK_END);
    const char* mapped = size > 0 ? mmap(NULL, size, PROT_READ, MAP_PRIVATE, file, 0) : MAP_FAILED;
    if (mapped != MAP_FAILED) rules = mapped, end_of_rules = mapped + size;
    close(file);
  }
  is_ready = true;
}

bool is_fenced(void) {
  get_ready();
  return *folder;
}

bool is_writable(const char* path) {
  for (const char* rule = rules; rule < end_of_rules; rule += strlen(rule) + 1) {
    const size_t length = strlen(rule + 1);
    if (strncmp(path, rule + 1, length) == 0 && (!path[length] || path[length] == '/')) {
      return *rule == '+';
    }
  }
  return false;
}

// A note is a symbolic link, since that is made whole or not at all.
static void place_of(const char* kind, const char* key, char* path) {
  int length = snprintf(path, PATH_MAX, "%.3500s/%s/", folder, kind);
  const size_t size = strlen(key);
  for (key += size > NAME_MAX ? size - NAME_MAX : 0; *key; key++) {
    path[length++] = *key == '/' ? '|' : *key;
  }
  path[length] = '\0';
}

void note(const char* kind, const char* key, const char* value) {
  char path[PATH_MAX];
  place_of(kind, key, path);
  syscall(SYS_symlinkat, value, AT_FDCWD, path);
}

bool recall(const char* kind, const char* key, char* value, size_t size) {
  char path[PATH_MAX];
  place_of(kind, key, path);
  const ssize_t length = readlink(path, value, size - 1);
  if (length > 0) value[length] = '\0';
  return length > 0;
}

bool refuse(const char* kind, const char* what, int error) {
  note(kind, what, what);
  errno = error;
  return false;
}
