// Small kernels for tests/simulator/test_races.py. With `sound` at 0, most lack one barrier or
// wait.
#include <cooperative_groups.h>

#include "barriers.cuh"

__device__ void sync_if(int sound) {
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %0, 0; @p bar.sync 0; }" ::"r"(sound) : "memory");
}

KERNEL read_too_early(const int* in, int* out, int sound) {
  __shared__ int staged[64];
  staged[threadIdx.x] = 0;
  __syncthreads();
  if (threadIdx.x < 32) staged[threadIdx.x] = in[threadIdx.x];
  sync_if(sound);
  out[threadIdx.x] = staged[threadIdx.x % 32];
}

KERNEL overwritten_too_early(const int* in, int* out, int sound) {
  __shared__ int staged[64];
  for (int round = 0; round < 2; ++round) {
    staged[threadIdx.x] = in[64 * round + threadIdx.x];
    __syncthreads();
    out[64 * round + threadIdx.x] = staged[63 - threadIdx.x];
    sync_if(sound);
  }
}

KERNEL two_writers(const int* in, int* out, int sound) {
  __shared__ int box;
  if (threadIdx.x == 0) box = in[0];
  sync_if(sound);
  if (threadIdx.x == 32) box = in[1];
  __syncthreads();
  out[threadIdx.x] = box;
}

KERNEL sum_not_yet_cleared(const int* in, int* out, int sound) {
  __shared__ int sum;
  if (threadIdx.x == 0) sum = 0;
  sync_if(sound);
  atomicAdd(&sum, in[threadIdx.x]);
  __syncthreads();
  out[threadIdx.x] = sum;
}

KERNEL through_global_memory(const int* in, int* out, int sound) {
  out[128 + threadIdx.x] = in[threadIdx.x];
  sync_if(sound);
  out[threadIdx.x] = out[191 - threadIdx.x];
}

KERNEL flag_with_no_fence(const int* in, int* out, int sound) {
  __shared__ int box;
  __shared__ volatile int is_full;
  if (threadIdx.x == 0) is_full = box = 0;
  __syncthreads();
  if (threadIdx.x == 0) {
    box = in[0];
    asm volatile("{ .reg .pred p; setp.ne.s32 p, %0, 0; @p membar.cta; }" ::"r"(sound) : "memory");
    is_full = 1;
  }
  while (threadIdx.x >= 32 && !is_full) continue;
  __threadfence_block();
  if (threadIdx.x >= 32) out[threadIdx.x] = box;
}

KERNEL copy_not_awaited(const int* in, int* out, int sound) {
  __shared__ int staged[64];
  staged[threadIdx.x] = 0;
  asm volatile(
      "cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(staged + threadIdx.x)),
      "l"(in + threadIdx.x)
      : "memory");
  if (sound) asm volatile("cp.async.wait_all;" ::: "memory");
  out[threadIdx.x] = staged[threadIdx.x];
  asm volatile("cp.async.wait_all;" ::: "memory");
}

KERNEL copy_never_awaited(const int* in, int* out, int sound) {
  __shared__ int staged[64];
  staged[threadIdx.x] = 0;
  asm volatile(
      "cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(staged + threadIdx.x)),
      "l"(in + threadIdx.x)
      : "memory");
  if (sound) asm volatile("cp.async.wait_all;" ::: "memory");
  out[threadIdx.x] = staged[threadIdx.x];
}

KERNEL all_volatile(const int* in, int* out, int sound) {
  __shared__ volatile int staged[64];
  staged[threadIdx.x] = 0;
  __syncthreads();
  staged[threadIdx.x] = in[threadIdx.x];
  sync_if(sound);
  if (threadIdx.x < 32) out[threadIdx.x] = staged[63 - threadIdx.x];
}

KERNEL bulk_load_not_awaited(const int* in, int* out, int sound) {
  __shared__ alignas(16) int staged[64];
  __shared__ Barrier full;
  staged[threadIdx.x] = 0;
  if (threadIdx.x == 0) full.init(1);
  __syncthreads();
  if (threadIdx.x == 0) {
    full.expect(256);
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 256, "
        "[%2];" ::"r"(shared_address(staged)),
        "l"(in), "r"(shared_address(&full))
        : "memory");
  }
  if (sound || threadIdx.x < 32) full.wait(0);
  out[threadIdx.x] = staged[threadIdx.x];
}

KERNEL bulk_store_not_awaited(const int* in, int* out, int sound) {
  __shared__ alignas(16) int staged[4];
  for (int round = 0; round < 2 && threadIdx.x == 0; ++round) {
    for (int i = 0; i < 4; ++i) staged[i] = in[4 * round + i];
    asm volatile(
        "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 16; cp.async.bulk.commit_group;" ::
            "l"(out + 4 * round),
        "r"(shared_address(staged))
        : "memory");
    if (sound) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  }
}

// It needs a warpgroup. The factors are overwritten while wgmma may still be reading them.
KERNEL product_not_awaited(const int* in, float* out, int sound) {
  __shared__ alignas(1024) int rows[72 * 8];
  for (int i = threadIdx.x; i < 72 * 8; i += 128) rows[i] = 0x3c003c00;
  __syncthreads();
  const uint64_t start = 3ull << 62 | 16ull << 32 | shared_address(rows) >> 4;
  float d[4];
  asm volatile(
      "wgmma.fence.sync.aligned;"
      "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %5, 0, 1, 1, 0, 0;"
      "wgmma.commit_group.sync.aligned;"
      : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3])
      : "l"(start), "l"(start + 128)
      : "memory");
  if (sound) asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  __syncthreads();
  rows[threadIdx.x] = in[threadIdx.x];
  asm volatile("wgmma.wait_group.sync.aligned 0;" : "+f"(d[0])::"memory");
  out[threadIdx.x] = d[0];
}

KERNEL __cluster_dims__(2) neighbour_not_awaited(const int* in, int* out, int sound) {
  __shared__ int own;
  const auto cluster = cooperative_groups::this_cluster();
  if (threadIdx.x == 0) own = 0;
  cluster.sync();
  if (threadIdx.x == 0) own = in[blockIdx.x];
  if (sound) cluster.sync();
  if (threadIdx.x == 0) out[blockIdx.x] = *cluster.map_shared_rank(&own, blockIdx.x ^ 1);
  cluster.sync();
}

// The sum is the same if both reads come out the other way, and not if one does.
KERNEL races_that_cancel(const int* in, int* out, int sound) {
  __shared__ int gain, loss;
  if (threadIdx.x == 0) gain = loss = 0;
  __syncthreads();
  if (threadIdx.x == 0) gain = loss = in[0];
  sync_if(sound);
  out[threadIdx.x] = gain - loss;
}

KERNEL index_not_awaited(const int* in, int* out, int sound) {
  __shared__ int index;
  if (threadIdx.x == 0) index = 1 << 16;
  __syncthreads();
  if (threadIdx.x == 0) index = in[0];
  sync_if(sound);
  out[threadIdx.x] = in[index];
}

// Every warp writes the same flag, the halves of a word have two writers, a racing read is dropped,
// and so is one of memory that nothing wrote.
KERNEL benign(const int* in, int* out, int) {
  __shared__ int flag, unused[64], staged[64];
  __shared__ short halves[2];
  flag = in[0];
  if (threadIdx.x % 32 == 0) halves[threadIdx.x / 32] = in[threadIdx.x];
  staged[threadIdx.x] = in[threadIdx.x];
  asm volatile("" ::"r"(shared_address(unused)) : "memory");
  const int early = staged[63 - threadIdx.x] + unused[threadIdx.x] + flag;
  __syncthreads();
  out[threadIdx.x] = (early & in[1] >> 20) + flag + halves[0] + halves[1];
}

// Each skips a store that would change nothing.
KERNEL check_then_store(const int* in, int* out, int) {
  if (in[threadIdx.x] % 32 == 0 && !out[0]) out[0] = 1;
  if (in[threadIdx.x] > out[4]) atomicMax(out + 4, in[threadIdx.x]);
}

KERNEL volatile_under_a_lock(const int* in, int* out, int) {
  __shared__ int lock;
  __shared__ volatile int sum;
  if (threadIdx.x == 0) lock = sum = 0;
  __syncthreads();
  if (threadIdx.x % 32 == 0) {
    while (atomicCAS(&lock, 0, 1)) continue;
    sum = sum + in[threadIdx.x];
    atomicExch(&lock, 0);
  }
  __syncthreads();
  out[0] = sum;
}

KERNEL flag_never_cleared(const int* in, int* out, int) {
  __shared__ int flag;
  if (in[threadIdx.x] < 0) flag = in[0];
  __syncthreads();
  out[0] = flag != 0;
}

// A maximum drops the NaN that unwritten memory holds here, but not what it may hold on a GPU.
KERNEL maximum(const float* in, float* out, int written) {
  __shared__ float staged[64];
  if (threadIdx.x < written) staged[threadIdx.x] = in[threadIdx.x];
  __syncthreads();
  out[threadIdx.x] = fmaxf(staged[threadIdx.x], staged[63 - threadIdx.x]);
}

KERNEL order_of_starts(int* count, int* order) {
  if (threadIdx.x % 32 == 0) order[atomicAdd(count, 1)] = 4 * blockIdx.x + threadIdx.x / 32;
}
