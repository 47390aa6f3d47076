// Refuses to make, change or remove a file that is not ours.
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <unistd.h>
#include <utime.h>

#include "fence.h"

// What a call needs of the last part of its path.
enum { kExisting = 1, kAbsent = 2, kEither = kExisting | kAbsent, kFollowed = 4, kFolder = 8 };
enum { kMostLinks = 8 };

static const char kSharedMemory[] = "/dev/shm/";

// The kernel resolves the path, so neither a link nor ".." leads round the rules.
static int locate(int base, const char* path, int flags, char* resolved) {
  const int file = syscall(SYS_openat, base, path, O_PATH | O_CLOEXEC | flags);
  if (file < 0) return file;
  char link[32];
  snprintf(link, sizeof link, "/proc/self/fd/%d", file);
  const ssize_t length = readlink(link, resolved, PATH_MAX - NAME_MAX - 2);
  strcpy(resolved + (length > 0 ? length : 0), length > 0 ? "" : "/?");
  return file;
}

// Processes make their segments directly in /dev/shm, where a server's own lie too.
static const char* segment_of(const char* path) {
  const size_t length = sizeof kSharedMemory - 1;
  const bool is_one = strncmp(path, kSharedMemory, length) == 0 && !strchr(path + length, '/');
  return is_one ? path + length : NULL;
}

static bool may_change(int file, const char* path) {
  struct stat status;
  char ignored[2];
  const bool has_no_name = *path != '/' || (fstat(file, &status) == 0 && !status.st_nlink);
  close(file);
  return has_no_name || S_ISCHR(status.st_mode) || is_writable(path) ||
         (segment_of(path) && recall("segments", segment_of(path), ignored, sizeof ignored)) ||
         refuse("refused-paths", path, EROFS);
}

static bool may_make(const char* path, int need) {
  if (segment_of(path) && !(need & kFolder)) {
    note("segments", segment_of(path), "+");
    return true;
  }
  return is_writable(path) || refuse("refused-paths", path, EROFS);
}

// A call that must fail by itself is let through, so that it fails as it would have.
static bool judge(int base, const char* path, int need, int links) {
  char resolved[PATH_MAX], parent[PATH_MAX];
  const int file = locate(base, path, need & kFollowed ? 0 : O_NOFOLLOW, resolved);
  if (file >= 0 && need & kExisting) return may_change(file, resolved);
  if (file >= 0) close(file);
  if (file >= 0 || !(need & kAbsent) || strlen(path) >= sizeof parent) return true;

  size_t length = strlen(strcpy(parent, path));
  while (length > 1 && parent[length - 1] == '/') parent[--length] = '\0';
  char* slash = strrchr(parent, '/');
  const char* name = slash ? slash + 1 : parent;
  if (slash) *slash = '\0';
  const int folder = locate(base, !slash ? "." : slash == parent ? "/" : parent, 0, resolved);
  if (folder < 0) return true;
  bool is_allowed;
  const size_t end = strcmp(resolved, "/") ? strlen(resolved) : 0;
  snprintf(resolved + end, NAME_MAX + 2, "/%.255s", name);
  const ssize_t target = need & kFollowed ? readlink(resolved, parent, sizeof parent - 1) : -1;
  if (target > 0) {  // a link to a file that does not exist yet
    parent[target] = '\0';
    is_allowed = links < kMostLinks ? judge(folder, parent, need, links + 1)
                                    : refuse("refused-paths", resolved, ELOOP);
  } else {
    is_allowed = may_make(resolved, need);
  }
  close(folder);
  return is_allowed;
}

static bool may(int base, const char* path, int need) {
  if (!is_fenced() || !path) return true;
  const int error = errno;
  if (!judge(base, path, need, 0)) return false;
  errno = error;
  return true;
}

// NVIDIA's driver asks its own daemons, such as the one for persistence mode.
bool may_use_socket(const char* path, bool is_made) {
  if (is_made) return may(AT_FDCWD, path, kAbsent);
  char resolved[PATH_MAX];
  const int file = locate(AT_FDCWD, path, 0, resolved);
  if (file < 0) return true;
  close(file);
  return is_writable(resolved) || strstr(resolved, "/nvidia-") ||
         refuse("refused-addresses", resolved, ECONNREFUSED);
}

static bool may_open(int base, const char* path, int flags) {
  const bool writes = (flags & O_ACCMODE) != O_RDONLY || flags & O_TRUNC;
  if ((flags & O_TMPFILE) == O_TMPFILE || !(writes || flags & O_CREAT)) return true;
  const int need = (writes && !(flags & O_EXCL) ? kExisting : 0) | (flags & O_CREAT ? kAbsent : 0);
  return may(base, path, need | kFollowed);
}

static bool may_fopen(const char* path, const char* mode) {
  return may_open(AT_FDCWD, path, *mode != 'r' ? O_RDWR | O_CREAT : strchr(mode, '+') ? O_RDWR : 0);
}

static bool may_open_segment(const char* name, int flags) {
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s%s", kSharedMemory, name + strspn(name, "/"));
  return may_open(AT_FDCWD, path, flags);
}

#define GUARDED(type, name, parameters, arguments, is_allowed, failure) \
  EXPORTED type name parameters { return (is_allowed) ? NEXT(name) arguments : (failure); }
#define CALL(name, parameters, arguments, is_allowed) \
  GUARDED(int, name, parameters, arguments, is_allowed, -1)
#define HERE(path, need) may(AT_FDCWD, path, need)

#define OPEN(name, base, parameters, arguments)                                \
  EXPORTED int name parameters {                                               \
    va_list rest;                                                              \
    va_start(rest, flags);                                                     \
    const bool has_mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE; \
    const mode_t mode = has_mode ? va_arg(rest, mode_t) : 0;                   \
    va_end(rest);                                                              \
    return may_open(base, path, flags) ? NEXT(name) arguments : -1;            \
  }

// libc picks the name, so a segment is noted once it has been made.
#define TEMPORARY(name, parameters, arguments)                                 \
  EXPORTED int name parameters {                                               \
    const int file = HERE(path, kAbsent) ? NEXT(name) arguments : -1;          \
    if (file >= 0 && is_fenced() && segment_of(path)) may_make(path, kAbsent); \
    return file;                                                               \
  }

typedef const char* Path;

// Each of these has a second name, for programs with 64-bit offsets.
#define OPENERS(bits)                                                                            \
  OPEN(open##bits, AT_FDCWD, (Path path, int flags, ...), (path, flags, mode))                   \
  OPEN(openat##bits, base, (int base, Path path, int flags, ...), (base, path, flags, mode))     \
  CALL(__open##bits##_2, (Path path, int flags), (path, flags), may_open(AT_FDCWD, path, flags)) \
  CALL(__openat##bits##_2, (int base, Path path, int flags), (base, path, flags),                \
       may_open(base, path, flags))                                                              \
  CALL(creat##bits, (Path path, mode_t mode), (path, mode), HERE(path, kEither | kFollowed))     \
  CALL(truncate##bits, (Path path, off_t size), (path, size), HERE(path, kExisting | kFollowed)) \
  GUARDED(FILE*, fopen##bits, (Path path, Path mode), (path, mode), may_fopen(path, mode), NULL) \
  GUARDED(FILE*, freopen##bits, (Path path, Path mode, FILE * file), (path, mode, file),         \
          may_fopen(path, mode), NULL)                                                           \
  TEMPORARY(mkstemp##bits, (char* path), (path))                                                 \
  TEMPORARY(mkostemp##bits, (char* path, int flags), (path, flags))                              \
  TEMPORARY(mkstemps##bits, (char* path, int suffix), (path, suffix))                            \
  TEMPORARY(mkostemps##bits, (char* path, int suffix, int flags), (path, suffix, flags))

// clang-format off
OPENERS()
OPENERS(64)
CALL(shm_open, (Path name, int flags, mode_t mode), (name, flags, mode),
     may_open_segment(name, flags))
CALL(shm_unlink, (Path name), (name), may_open_segment(name, O_RDWR))

GUARDED(char*, mkdtemp, (char* path), (path), HERE(path, kAbsent | kFolder), NULL)
CALL(mkdir, (Path path, mode_t mode), (path, mode), HERE(path, kAbsent | kFolder))
CALL(mkdirat, (int base, Path path, mode_t mode), (base, path, mode),
     may(base, path, kAbsent | kFolder))
CALL(mkfifo, (Path path, mode_t mode), (path, mode), HERE(path, kAbsent))
CALL(symlink, (Path target, Path path), (target, path), HERE(path, kAbsent))
CALL(symlinkat, (Path target, int base, Path path), (target, base, path), may(base, path, kAbsent))
// A second name would let a later write reach the first.
CALL(link, (Path from, Path to), (from, to), HERE(from, kExisting) && HERE(to, kAbsent))
CALL(linkat, (int base, Path from, int other, Path to, int flags), (base, from, other, to, flags),
     may(base, from, kExisting | kFollowed) && may(other, to, kAbsent))

CALL(remove, (Path path), (path), HERE(path, kExisting))
CALL(rmdir, (Path path), (path), HERE(path, kExisting))
CALL(unlink, (Path path), (path), HERE(path, kExisting))
CALL(unlinkat, (int base, Path path, int flags), (base, path, flags), may(base, path, kExisting))
CALL(rename, (Path from, Path to), (from, to), HERE(from, kExisting) && HERE(to, kEither))
CALL(renameat, (int base, Path from, int other, Path to), (base, from, other, to),
     may(base, from, kExisting) && may(other, to, kEither))
CALL(renameat2, (int base, Path from, int other, Path to, unsigned flags),
     (base, from, other, to, flags), may(base, from, kExisting) && may(other, to, kEither))

CALL(chmod, (Path path, mode_t mode), (path, mode), HERE(path, kExisting | kFollowed))
CALL(fchmodat, (int base, Path path, mode_t mode, int flags), (base, path, mode, flags),
     may(base, path, kExisting | kFollowed))
CALL(chown, (Path path, uid_t user, gid_t group), (path, user, group),
     HERE(path, kExisting | kFollowed))
CALL(fchownat, (int base, Path path, uid_t user, gid_t group, int flags),
     (base, path, user, group, flags), may(base, path, kExisting | kFollowed))
CALL(utime, (Path path, const struct utimbuf* times), (path, times),
     HERE(path, kExisting | kFollowed))
CALL(utimes, (Path path, const struct timeval times[2]), (path, times),
     HERE(path, kExisting | kFollowed))
CALL(utimensat, (int base, Path path, const struct timespec times[2], int flags),
     (base, path, times, flags),
     may(base, path, kExisting | (flags & AT_SYMLINK_NOFOLLOW ? 0 : kFollowed)))
// clang-format on
