// Small kernels for tests/simulator/test_clusters.py, which says what each should give.
#include <cooperative_groups.h>

#include "barriers.cuh"

namespace cg = cooperative_groups;

KERNEL places(int* out) {
  const auto cluster = cg::this_cluster();
  const dim3 index = cg::this_grid().cluster_index(), place = cluster.block_index();
  int* own = out + 5 * (blockIdx.x + gridDim.x * blockIdx.y);
  own[0] = cluster.block_rank(), own[1] = cluster.num_blocks();
  own[2] = index.x + 10 * index.y, own[3] = place.x + 10 * place.y;
  own[4] = cg::this_grid().num_clusters();
}

// Each block reads the next one's shared memory, and all add to the first one's.
KERNEL __cluster_dims__(4) neighbours(int* out, int beyond) {
  __shared__ int own, sum;
  const auto cluster = cg::this_cluster();
  if (threadIdx.x == 63) own = blockIdx.x, sum = 0;
  cluster.sync();
  atomicAdd(cluster.map_shared_rank(&sum, 0), 1);
  const int seen = *cluster.map_shared_rank(&own, (cluster.block_rank() + 1) % 4 + beyond);
  cluster.sync();
  if (threadIdx.x == 0) out[blockIdx.x] = 1000 * sum + seen;
}

// Each of two blocks loads half of 32 numbers for both.
KERNEL multicast(const int* from, int* out, int blocks) {
  __shared__ alignas(16) int both[32];
  __shared__ Barrier full;
  const auto cluster = cg::this_cluster();
  const int half = 16 * cluster.block_rank();
  if (threadIdx.x == 0) full.init(1), full.expect(128);
  cluster.sync();
  if (threadIdx.x == 0) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
        "[%0], [%1], 64, [%2], %3;" ::"r"(shared_address(both + half)),
        "l"(from + half), "r"(shared_address(&full)), "h"(short(blocks))
        : "memory");
  }
  full.wait(0);
  out[32 * blockIdx.x + threadIdx.x] = both[threadIdx.x];
  cluster.sync();
}

// Each of two blocks sends the other one number by st.async, and four by a bulk copy.
KERNEL send_across(int* out) {
  __shared__ alignas(16) int outbox[4], inbox[8];
  __shared__ Barrier full;
  const auto cluster = cg::this_cluster();
  for (int i = 0; i < 4; ++i) outbox[i] = 10 * blockIdx.x + i;
  full.init(1), full.expect(20);
  cluster.sync();
  const auto across = [&](void* own) {
    uint32_t address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(address)
        : "r"(shared_address(own)), "r"(cluster.block_rank() ^ 1));
    return address;
  };
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0+16], %1, [%2];"
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%3], 16, "
      "[%2];" ::"r"(across(inbox)),
      "r"(blockIdx.x + 7), "r"(across(&full)), "r"(shared_address(outbox))
      : "memory");
  full.wait(0);
  for (int i = 0; i < 5; ++i) out[5 * blockIdx.x + i] = inbox[i];
  cluster.sync();
}

#if __CUDA_ARCH__ >= 1000
// A block does its own tile, and then those of the blocks that it can keep from starting.
KERNEL persistent(int* visits, int* visitors) {
  __shared__ alignas(16) int answer[4];
  __shared__ Barrier full;
  full.init(1);
  for (int x = blockIdx.x, y = blockIdx.y, goes_on = 1, phase = 0; goes_on; phase ^= 1) {
    atomicAdd(visits + x + gridDim.x * y, 1);
    visitors[x + gridDim.x * y] = blockIdx.x + gridDim.x * blockIdx.y;
    full.expect(16);
    asm volatile(
        "clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.b128 "
        "[%0], [%1];" ::"r"(shared_address(answer)),
        "r"(shared_address(&full)));
    full.wait(phase);
    asm volatile(
        "{ .reg .pred got; .reg .b128 whole; ld.shared.b128 whole, [%3];"
        "clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 got, whole; selp.u32 %2, 1, 0, "
        "got;"
        "clusterlaunchcontrol.query_cancel.get_first_ctaid.v4.b32.b128 {%0, %1, _, _}, whole; }"
        : "=r"(x), "=r"(y), "=r"(goes_on)
        : "r"(shared_address(answer))
        : "memory");
  }
}
#endif
