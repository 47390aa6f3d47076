// Small kernels for tests/simulator/test_tensor_memory.py, which says what each should give.
#include "barriers.cuh"

__device__ uint32_t allocate(uint32_t columns) {
  __shared__ uint32_t first;
  if (threadIdx.x < 32) {
    asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], %1;" ::"r"(
                     shared_address(&first)),
                 "r"(columns)
                 : "memory");
  }
  __syncthreads();
  return first;
}

__device__ void deallocate(uint32_t first, uint32_t columns) {
  __syncthreads();
  if (threadIdx.x < 32) {
    asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, %1;" ::"r"(first),
                 "r"(columns));
  }
}

__device__ uint32_t own_lanes() { return threadIdx.x / 32 * 32 << 16; }

__device__ void store(uint32_t address, uint32_t value) {
  asm volatile("tcgen05.st.sync.aligned.32x32b.x1.b32 [%0], {%1};" ::"r"(address), "r"(value));
}

__device__ uint32_t load(uint32_t address) {
  uint32_t value;
  asm volatile("tcgen05.ld.sync.aligned.32x32b.x1.b32 {%0}, [%1];" : "=r"(value) : "r"(address));
  return value;
}

KERNEL peek(uint32_t* out, uint32_t columns, uint32_t offset, uint32_t freed) {
  const uint32_t first = allocate(columns);
  store(first + own_lanes(), threadIdx.x);
  out[threadIdx.x] = load(first + own_lanes() + offset);
  if (freed) deallocate(first, freed);
}

// Each cell holds 256 * lane + column. Eight registers are loaded from the lane `start` of each
// quarter, and stored 32 columns further on. Those columns are returned too.
#define SHAPE(name, loading, storing, second)                                                     \
  KERNEL name(uint32_t* loaded, uint32_t* stored, uint32_t start) {                               \
    const uint32_t first = allocate(64), own = first + own_lanes(), at = own + (start << 16);     \
    for (int column = 0; column < 32; ++column) store(own + column, 256 * threadIdx.x + column);  \
    uint32_t* r = loaded + 8 * threadIdx.x;                                                       \
    asm volatile("tcgen05.ld.sync.aligned." loading ".b32 {%0,%1,%2,%3,%4,%5,%6,%7}, [%8]" second \
                 ";"                                                                              \
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]), "=r"(r[4]), "=r"(r[5]),        \
                   "=r"(r[6]), "=r"(r[7])                                                         \
                 : "r"(at));                                                                      \
    asm volatile("tcgen05.st.sync.aligned." storing ".b32 [%8]" second                            \
                 ", {%0,%1,%2,%3,%4,%5,%6,%7};" ::"r"(r[0]),                                      \
                 "r"(r[1]), "r"(r[2]), "r"(r[3]), "r"(r[4]), "r"(r[5]), "r"(r[6]), "r"(r[7]),     \
                 "r"(at + 32));                                                                   \
    for (int column = 0; column < 32; ++column)                                                   \
      stored[32 * threadIdx.x + column] = load(own + 32 + column);                                \
    deallocate(first, 64);                                                                        \
  }

SHAPE(shape_16x64b, "16x64b.x8", "16x64b.x8", "")
SHAPE(shape_16x128b, "16x128b.x4", "16x128b.x4", "")
SHAPE(shape_16x256b, "16x256b.x2", "16x256b.x2", "")
SHAPE(shape_16x32bx2, "16x32bx2.x8", "16x32bx2.x8", ", 8")
SHAPE(shape_packed, "16x256b.x2.pack::16b", "16x256b.x2.unpack::16b", "")

// Each block has 128 rows of each factor, of 16 halves with no swizzle, and returns 64 columns of
// its tensor memory. The left factor goes through tensor memory if the product names `[%1]`.
#define PRODUCT(name, group, copying, product)                                                     \
  KERNEL name(const uint4* left, const uint4* right, uint32_t* out, uint32_t description,          \
              int waits) {                                                                         \
    __shared__ __align__(128) uint4 factors[2][2][128];                                            \
    __shared__ Barrier done;                                                                       \
    const uint32_t row = threadIdx.x, own = 128 * blockIdx.x + row, first = allocate(128);         \
    for (int half = 0; half < 2; ++half) {                                                         \
      factors[0][half][row] = left[2 * own + half], factors[1][half][row] = right[2 * own + half]; \
    }                                                                                              \
    if (!row) done.init(1);                                                                        \
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");                    \
    if (!own) {                                                                                    \
      const uint64_t strides = 128ull << 16 | 8ull << 32 | 1ull << 46;                             \
      asm volatile(                                                                                \
          "{ .reg .pred p; setp.ne.b32 p, 0, 0;" copying product                                   \
          "tcgen05.commit.cta_group::" group                                                       \
          ".mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [%5], %6; }" ::"r"(       \
              first),                                                                              \
          "r"(first + 64), "l"(strides | shared_address(factors[0]) >> 4),                         \
          "l"(strides | shared_address(factors[1]) >> 4), "r"(description),                        \
          "r"(shared_address(&done)), "h"(uint16_t((1 << gridDim.x) - 1)));                        \
    }                                                                                              \
    __syncthreads();                                                                               \
    if (waits) done.wait(0);                                                                       \
    for (int column = 0; column < 64; ++column)                                                    \
      out[64 * own + column] = load(first + own_lanes() + column);                                 \
    __syncthreads();                                                                               \
    done.wait(0);                                                                                  \
    deallocate(first, 128);                                                                        \
  }

PRODUCT(alone, "1", "", "tcgen05.mma.cta_group::1.kind::f16 [%0], %2, %3, %4, p;")
PRODUCT(with_weights_kept, "1", "", "tcgen05.mma.ws.cta_group::1.kind::f16 [%0], %2, %3, %4, p;")
PRODUCT(in_a_pair, "2", "", "tcgen05.mma.cta_group::2.kind::f16 [%0], %2, %3, %4, p;")
PRODUCT(copied_in_a_pair, "2", "tcgen05.cp.cta_group::2.128x256b [%1], %2;",
        "tcgen05.mma.cta_group::2.kind::f16 [%0], [%1], %3, %4, p;")
PRODUCT(twice_with_a_gap, "1", "tcgen05.mma.cta_group::1.kind::f16 [%0], %2, %3, %4, p;",
        "tcgen05.mma.cta_group::1.kind::f16 [%0], %2, %3, %4, {0, 2, 0, 0}, 1, 2;")

// Loads 16 x 16 bytes, and stores the same registers as two matrices of 8 rows.
KERNEL turn_bytes(uint4* rows, uint2* registers) {
  __shared__ uint4 tile[32];
  tile[threadIdx.x] = rows[threadIdx.x % 16];
  __syncwarp();
  uint2& own = registers[threadIdx.x];
  asm volatile(
      "ldmatrix.sync.aligned.m16n16.x1.trans.shared.b8 {%0, %1}, [%2];"
      "stmatrix.sync.aligned.m16n8.x2.trans.shared.b8 [%2], {%0, %1};"
      : "=r"(own.x), "=r"(own.y)
      : "r"(shared_address(tile + threadIdx.x))
      : "memory");
  if (threadIdx.x < 16) rows[threadIdx.x] = tile[threadIdx.x];
}

// Returns the 128 bytes that a box of one axis fills in shared memory.
KERNEL load_box(const void* map, uint32_t* out, int first, int bytes) {
  __shared__ __align__(128) uint32_t box[32];
  __shared__ Barrier landed;
  if (threadIdx.x == 0) {
    landed.init(1);
    landed.expect(bytes);
    asm volatile(
        "cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2}], [%3];" ::"r"(shared_address(box)),
        "l"(map), "r"(first), "r"(shared_address(&landed))
        : "memory");
  }
  __syncwarp();
  landed.wait(0);
  out[threadIdx.x] = box[threadIdx.x];
}
