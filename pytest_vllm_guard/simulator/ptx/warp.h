// What instructions work on: a warp's registers, and its block's memory.
#pragma once

#include <cstring>
#include <vector>

#include "memory.h"
#include "program.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace ptx {

// A cp.async that has been issued. It lands as late as it may, to expose a wait that is missing.
struct PendingCopy {
  char* to;
  const char* from;
  uint32_t group, serial;
  uint32_t issue;              // In the watch.
  uint8_t lane, size, copied;  // The rest is filled with zeros.
};

class Cluster;

struct Warp {
  Plane* planes;
  Memory* memory;
  Cluster* cluster;
  Watch* watch;  // Null, unless the cluster is watched for races.
  int index;
  uint32_t number;  // Within the cluster.
  Mask live, at_cluster_barrier, past_cluster_barrier;
  uint64_t signals;  // How often it has changed a barrier, which may let another warp go on.
  std::vector<PendingCopy> copies;
  uint32_t copies_issued, committed_groups[kLanes], committed_stores[kLanes];

  Plane& operand(const Instruction& instruction, size_t index) const {
    return planes[instruction.operands[index]];
  }

  // Of an instruction whose addresses are its first operands.
  uint32_t shared_address(const Instruction& instruction, size_t index, int lane) const {
    return operand(instruction, index).lane[lane] + instruction.addresses[index].offset;
  }
};

void land_all_copies(Warp& warp);

// For `for (int lane : Lanes{mask})`.
struct Lanes {
  Mask rest;
  Lanes begin() const { return *this; }
  Lanes end() const { return {0}; }
  int operator*() const { return __builtin_ctz(rest); }
  void operator++() { rest &= rest - 1; }
  bool operator!=(Lanes other) const { return rest != other.rest; }
};

// A whole warp, which is usual, gets a loop with no branches.
template <typename Visit>
__attribute__((always_inline)) inline void for_each_lane(Mask lanes, Visit visit) {
  if (lanes == kAllLanes) {
#pragma GCC unroll 32
    for (int lane = 0; lane < kLanes; ++lane) visit(lane);
  } else {
    for (int lane : Lanes{lanes}) visit(lane);
  }
}

inline int first_of(Mask lanes) { return *Lanes{lanes}; }

// All ones in the given lanes.
inline uint32_t spread(Mask lanes, int lane) { return -(lanes >> lane & 1); }

inline void assign(Plane& to, const Plane& from, Mask lanes) {
  if (lanes == kAllLanes) {
    to = from;
    return;
  }
#ifdef __AVX512F__
  _mm512_mask_store_epi32(to.lane, lanes, _mm512_load_si512(from.lane));
  _mm512_mask_store_epi32(to.lane + 16, lanes >> 16, _mm512_load_si512(from.lane + 16));
#else
  Plane blended;
  for (int lane = 0; lane < kLanes; ++lane) {
    blended.lane[lane] = to.lane[lane] ^ ((to.lane[lane] ^ from.lane[lane]) & spread(lanes, lane));
  }
  to = blended;
#endif
}

inline Plane filled_with(uint32_t value) {
  Plane plane;
  for (uint32_t& each : plane.lane) each = value;
  return plane;
}

inline Mask lanes_where(const Plane& predicate) {
  Mask lanes = 0;
#ifdef __AVX512F__
  for (int part = 0; part < 2; ++part) {
    const __m512i words = _mm512_load_si512(predicate.lane + 16 * part);
    lanes |= Mask{_mm512_test_epi32_mask(words, _mm512_set1_epi32(1))} << 16 * part;
  }
#elif defined(__AVX2__)
  for (int part = 0; part < 4; ++part) {
    const __m256i words = _mm256_load_si256(reinterpret_cast<const __m256i*>(&predicate) + part);
    lanes |= Mask(_mm256_movemask_ps(_mm256_castsi256_ps(_mm256_slli_epi32(words, 31))))
             << 8 * part;
  }
#else
  for (int lane = 0; lane < kLanes; ++lane) lanes |= (predicate.lane[lane] & 1) << lane;
#endif
  return lanes;
}

}  // namespace ptx
