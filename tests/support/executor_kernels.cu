// Small kernels for tests/simulator/test_executor.py, which says what each should give.
#include <cooperative_groups.h>

#include <cassert>

#include "barriers.cuh"

KERNEL positions(int* out) {
  const int block = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
  const int thread = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
  out[block * blockDim.x * blockDim.y * blockDim.z + thread] = 1000 * block + thread;
}

// Each lane loops for a time of its own, and the shuffle needs them all again.
KERNEL collatz(int* out) {
  int steps = 0;
  for (int n = threadIdx.x + 1; n != 1; ++steps) n = n % 2 ? 3 * n + 1 : n / 2;
  out[threadIdx.x] = __shfl_xor_sync(~0u, steps, 1);
}

KERNEL exchanges(unsigned* out) {
  const unsigned lane = threadIdx.x;
  out[lane] = __shfl_sync(~0u, lane, 3, 8);
  out[32 + lane] = __shfl_up_sync(~0u, lane, 2, 16);
  out[64 + lane] = __shfl_down_sync(~0u, lane, 2, 16);
  out[96 + lane] = __ballot_sync(~0u, lane % 3 == 0);
  out[128 + lane] = 2 * __any_sync(~0u, lane == 5) + __all_sync(~0u, lane != 5);
}

KERNEL private_table(const int8_t* choices, long long* out) {
  volatile long long table[8];
  for (int i = 0; i < 8; ++i) table[i] = (1ll << 40) * threadIdx.x + i;
  out[threadIdx.x] = table[choices[threadIdx.x] & 7] + choices[threadIdx.x];
}

// The last warp leaves early, and must not be waited for.
KERNEL reverse(int* values) {
  extern __shared__ int staged[];
  if (threadIdx.x >= 96) return;
  staged[threadIdx.x] = values[threadIdx.x];
  __syncthreads();
  values[threadIdx.x] = staged[95 - threadIdx.x];
}

KERNEL hand_over(int* out, int awaited) {
  __shared__ int box;
  if (threadIdx.x < 32) {
    asm volatile("bar.sync 1, %0;" ::"r"(awaited) : "memory");
    out[threadIdx.x] = box;
  } else {
    box = 7;
    asm volatile("bar.arrive 1, %0;" ::"r"(awaited) : "memory");
  }
}

KERNEL arrive_then_sync(int* out) {
  __shared__ int staged[64];
  staged[threadIdx.x] = threadIdx.x;
  asm volatile("bar.arrive 1, 64; bar.sync 1, 64;" ::: "memory");
  out[threadIdx.x] = staged[63 - threadIdx.x];
}

KERNEL spin(volatile int* flag, int setter) {
  if (threadIdx.x == setter) *flag = 1;
  if (threadIdx.x < 32) {
    while (!*flag) continue;
  }
}

// What the two copies have brought when one group, and then none, may still be pending.
KERNEL staged_copies(const int* from, int* out) {
  __shared__ alignas(16) volatile int staged[8];
  const uint32_t to = shared_address(const_cast<int*>(staged));
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from));
  asm volatile("cp.async.commit_group;");
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, 8;" ::"r"(to + 16), "l"(from + 4));
  asm volatile("cp.async.commit_group; cp.async.wait_group 1;" ::: "memory");
  for (int i = 0; i < 8; ++i) out[i] = staged[i];
  asm volatile("cp.async.wait_group 0;" ::: "memory");
  for (int i = 0; i < 8; ++i) out[8 + i] = staged[i];
}

// out[16][8] = left[16][16] * right[16][8], in fp16.
KERNEL small_product(const uint16_t* left, const uint16_t* right, float* out) {
  __shared__ alignas(16) uint16_t tiles[256 + 128];
  const int lane = threadIdx.x;
  for (int i = lane; i < 384; i += 32) tiles[i] = i < 256 ? left[i] : right[i - 256];
  __syncwarp();
  uint32_t a[4], b[2];
  float d[4] = {};
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3])
               : "r"(shared_address(tiles + lane % 16 * 16 + lane / 16 * 8)));
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
               : "=r"(b[0]), "=r"(b[1])
               : "r"(shared_address(tiles + 256 + lane % 16 * 8)));
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  for (int i = 0; i < 4; ++i) out[(lane / 4 + i / 2 * 8) * 8 + lane % 4 * 2 + i % 2] = d[i];
}

// TMA loads 72 rows of 16 fp16. Then out[64][8] = rows[:64] * rows[64:].T, by wgmma.
KERNEL group_product(const void* map, float* out, int announced_bytes) {
  __shared__ alignas(1024) uint16_t rows[72 * 16];
  __shared__ uint64_t barrier;
  const uint32_t box = shared_address(rows), full = shared_address(&barrier);
  if (threadIdx.x == 127) asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(full));
  __syncthreads();
  if (threadIdx.x == 127) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(full),
                 "r"(announced_bytes));
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
        "[%0], [%1, {0, 0}], [%2];" ::"r"(box),
        "l"(map), "r"(full));
  }
  asm volatile(
      "{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared.b64 done, [%0], 0;"
      "@!done bra AGAIN; }" ::"r"(full));
  const uint64_t swizzled = 3ull << 62 | 16ull << 32;
  float d[4];
  asm volatile(
      "wgmma.fence.sync.aligned;"
      "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %5, 0, 1, 1, 0, 0;"
      "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
      : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3])
      : "l"(swizzled | box >> 4), "l"(swizzled | (box + 2048) >> 4));
  const int lane = threadIdx.x % 32, top = threadIdx.x / 32 * 16;
  for (int i = 0; i < 4; ++i) out[(top + lane / 4 + i / 2 * 8) * 8 + lane % 4 * 2 + i % 2] = d[i];
}

KERNEL take_tickets(int* counts, int* tickets) {
  __shared__ int sum;
  if (threadIdx.x == 0) sum = 0;
  __syncthreads();
  atomicAdd(&sum, threadIdx.x);
  tickets[blockIdx.x * blockDim.x + threadIdx.x] = atomicAdd(counts, 1);
  __syncthreads();
  __threadfence();
  if (threadIdx.x == 0) atomicAdd(counts + 1, sum);
}

KERNEL meet(int* arrivals, int blocks) {
  if (threadIdx.x == 0) atomicAdd(arrivals, 1);
  for (int seen = 0; seen < blocks;) {
    asm volatile("ld.acquire.gpu.b32 %0, [%1];" : "=r"(seen) : "l"(arrivals));
  }
}

// Twice, each block reads what its neighbour wrote before the grid's barrier.
KERNEL pass_round(int* from, int* to) {
  for (int round = 0; round < 2; ++round) {
    to[blockIdx.x] = from[(blockIdx.x + 1) % gridDim.x];
    cooperative_groups::this_grid().sync();
    from[blockIdx.x] = to[blockIdx.x];
    cooperative_groups::this_grid().sync();
  }
}

__device__ const unsigned char kPrimes[] = {2, 3, 5, 7};

struct Pair {
  int low;
  long long high;
};

__device__ __noinline__ int prime(int index) { return index < 0 ? 1 : kPrimes[index % 4]; }

__device__ __noinline__ Pair primes(int index, long long factor) {
  return {prime(index - 1), prime(index) * factor};
}

KERNEL calls(long long* out, int limit) {
  assert(threadIdx.x < limit);
  const Pair pair = primes(threadIdx.x, 1ll << 40);
  out[threadIdx.x] = pair.low + pair.high + (threadIdx.x % 2 ? prime(-1) : 0);
}

KERNEL peek(const char* bytes, long long offset, int* out) {
  *out = *reinterpret_cast<const int*>(bytes + offset * blockIdx.x);
}

KERNEL unusual(int* out, int goes_there) {
  if (goes_there) asm volatile("pmevent 1;");
  *out = 1;
}

KERNEL misbehave(const int* bytes, int how, int number) {
  __shared__ alignas(16) uint64_t room[2];
  const uint32_t at = shared_address(room);
  if (how == 0) __trap();
  if (how == 1) asm volatile("bar.sync %0;" ::"r"(number));
  if (how == 2) {
    asm volatile(
        "mbarrier.init.shared.b64 [%0], 1; mbarrier.arrive.shared.b64 _, [%0], %1;" ::"r"(at),
        "r"(number));
  }
  if (how == 4) {
    asm volatile("mbarrier.init.shared.b64 [%0], 0b1; mbarrier.inval.shared.b64 [%0];" ::"r"(at));
    if (number) asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(at));
  }
  if (how == 3) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(at), "l"(bytes),
                 "r"(number));
  }
}

// The first warp runs first, so it reads the right value only if it waits in each phase.
KERNEL wait_by_state(int* out) {
  __shared__ uint64_t barrier;
  __shared__ volatile int values[3];
  const uint32_t at = shared_address(&barrier);
  if (threadIdx.x == 0) asm volatile("mbarrier.init.shared.b64 [%0], 64;" ::"r"(at));
  __syncthreads();
  for (int phase = 0; phase < 3; ++phase) {
    if (threadIdx.x == 63 - phase % 2 * 63) values[phase] = 7 + phase;
    asm volatile(
        "{ .reg .b64 state; .reg .pred done; mbarrier.arrive.shared.b64 state, [%0];"
        "AGAIN: mbarrier.try_wait.shared.b64 done, [%0], state; @!done bra AGAIN; }" ::"r"(at)
        : "memory");
    out[phase * 64 + threadIdx.x] = values[phase];
  }
}

// As in XQA, the first warp overwrites the ticket after a load, with no barrier in between.
KERNEL pass_a_ticket(int* tickets, const int* later, int* out) {
  __shared__ volatile int ticket;
  if (threadIdx.x == 0) ticket = atomicAdd(tickets, 1);
  __syncthreads();
  const int seen = ticket;
  if (threadIdx.x < 32) {
    int sum = 0;
#pragma unroll
    for (int i = 0; i < 16; ++i) sum += later[i];
    ticket = sum;
  }
  out[threadIdx.x] = seen;
}

KERNEL count_across_the_block(int* out) {
  const int thread = threadIdx.x;
  out[thread] = __syncthreads_count(thread % 3 == 0);
  out[96 + thread] = 2 * __syncthreads_and(thread != 70) + __syncthreads_and(thread < 96);
  out[192 + thread] = 2 * __syncthreads_or(thread == 70) + __syncthreads_or(thread == 96);
}

KERNEL matches(unsigned* out) {
  const unsigned lane = threadIdx.x;
  int is_unanimous;
  out[lane] = __match_any_sync(~0u, (1ull << 40) * (lane % 4));
  out[32 + lane] = __match_all_sync(~0u, lane / 31, &is_unanimous) + is_unanimous;
  out[64 + lane] = __match_all_sync(~0u, out[127] & 0, &is_unanimous) + is_unanimous - 2;
  if (lane < 5) out[96 + lane] = __activemask();
}
