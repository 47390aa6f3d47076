// Tells which library some code belongs to.
#pragma once

#include <dlfcn.h>

#include <cstring>

namespace guard {

inline bool lies_in(const char* library, const void* code) {
  Dl_info found;
  return dladdr(code, &found) && found.dli_fname && std::strstr(found.dli_fname, library);
}

}  // namespace guard
