// The simulated GPU's limits, which simulator/environment.py passes in the environment.
#pragma once

#include <cstdio>
#include <cstdlib>

#include "policy.h"

namespace guard {

constexpr int kWarpSize = 32;
constexpr int kMaxThreadsPerBlock = 1024;
constexpr int kMaxBlockDepth = 64;
constexpr int kMaxGridWidth = 0x7fffffff;
constexpr int kMaxGridHeight = 65535;
constexpr int kRegisters = 65536;
constexpr int kDefaultSharedMemory = 48 * 1024;
constexpr int kL2CacheBytes = 50 << 20;
constexpr int kDriverVersion = 13000;

struct Profile {
  int major, minor, multiprocessors, shared_memory, threads, blocks, integrated;
  size_t memory;
  char name[96];

  int reserved_shared_memory() const { return major >= 8 ? 1024 : 0; }
  int shared_memory_per_block() const { return shared_memory - reserved_shared_memory(); }
};

inline const Profile& profile() {
  static const Profile parsed = [] {
    Profile p{};
    const char* text = std::getenv("GUARD_SIMULATED_GPU");
    if (!text || std::sscanf(text, "%d %d %d %d %d %d %d %zu %95[^\n]", &p.major, &p.minor,
                             &p.multiprocessors, &p.shared_memory, &p.threads, &p.blocks,
                             &p.integrated, &p.memory, p.name) != 9) {
      std::fputs("vllm-guard: GUARD_SIMULATED_GPU does not describe a GPU\n", stderr);
      std::abort();
    }
    return p;
  }();
  return parsed;
}

// Read at each call: how many GPUs a command line wants is known only once vLLM has parsed it.
inline int device_count() {
  const char* text = std::getenv("GUARD_SIMULATED_COUNT");
  return text ? std::atoi(text) : 1;
}

inline thread_local int current_device = 0;

inline bool is_device(int index) { return index >= 0 && index < device_count(); }

}  // namespace guard
