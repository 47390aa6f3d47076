// Describes tensors for TMA, and refuses the descriptions that cuda.h rules out.
#include <cuda.h>

#include <algorithm>
#include <cstring>

#include "../../ptx/executor.h"
#include "driver.h"

using namespace guard;

namespace {

// TMA rounds or flushes the values of these types.
bool is_converted(CUtensorMapDataType type) {
  return type == CU_TENSOR_MAP_DATA_TYPE_FLOAT32_FTZ || type == CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 ||
         type == CU_TENSOR_MAP_DATA_TYPE_TFLOAT32_FTZ;
}

uint16_t swizzled_bytes(CUtensorMapSwizzle swizzle) {
  return swizzle ? 16 << std::min(swizzle, CU_TENSOR_MAP_SWIZZLE_128B) : 0;
}

template <typename... Parts>
CUresult refuse_map(const Parts&... reason) {
  return driver_refusal(cudaErrorInvalidValue, "a tensor map ", reason...);
}

}  // namespace

extern "C" CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type,
                                           cuuint32_t rank, void* address, const cuuint64_t* sizes,
                                           const cuuint64_t* strides, const cuuint32_t* box,
                                           const cuuint32_t* steps,
                                           CUtensorMapInterleave interleave,
                                           CUtensorMapSwizzle swizzle, CUtensorMapL2promotion,
                                           CUtensorMapFloatOOBfill fill) {
  if (rank < (interleave ? 3 : 1) || rank > 5) return refuse_map("of rank ", rank);
  const unsigned alignment = interleave == CU_TENSOR_MAP_INTERLEAVE_32B ? 32 : 16;
  if (reinterpret_cast<uintptr_t>(address) % alignment) {
    return refuse_map("whose address is not aligned to ", alignment, " bytes");
  }
  for (cuuint32_t axis = 0; axis < rank; ++axis) {
    if (sizes[axis] < 1 || sizes[axis] > (1ull << 32) || box[axis] < 1 || box[axis] > 256) {
      return refuse_map("with a size of ", sizes[axis], " and a box of ", box[axis]);
    }
    if (axis + 1 < rank && (strides[axis] % alignment || strides[axis] >= (1ull << 40))) {
      return refuse_map("with a stride of ", strides[axis], " bytes");
    }
    const bool is_ignored = axis == 0 && !interleave;
    if (!is_ignored && (steps[axis] < 1 || steps[axis] > 8)) {
      return refuse_map("with a step of ", steps[axis]);
    }
  }
  using Type = ptx::TensorMap::Type;
  if (unsigned(type) > unsigned(Type::kPaddedU6)) return refuse_map("of type ", unsigned(type));
  ptx::TensorMap known = {};
  known.set_type(static_cast<Type>(type));
  if (known.type > Type::kU4 && (box[0] != 128 || sizes[0] % 128)) {
    return refuse_map("of padded elements, with a size of ", sizes[0], " and a box of ", box[0]);
  }
  if (const uint64_t row = box[0] * known.shared_bits() / 8; !interleave) {
    if (row % 16) return refuse_map("whose box has a row of ", row, " bytes");
    if (swizzle && row > swizzled_bytes(swizzle)) {
      return refuse_map("with a row of ", row, " bytes and a swizzle of ", swizzled_bytes(swizzle));
    }
  }
  if (interleave == CU_TENSOR_MAP_INTERLEAVE_32B && swizzle != CU_TENSOR_MAP_SWIZZLE_32B) {
    return refuse_map("with an interleave of 32 bytes and a swizzle of ", swizzled_bytes(swizzle));
  }
  std::memset(static_cast<void*>(map), 0, sizeof *map);
  // A map of any other kind stays empty, which the executor reports as unknown.
  const bool is_plain = !interleave && !fill && swizzle <= CU_TENSOR_MAP_SWIZZLE_128B &&
                        std::all_of(steps, steps + rank, [](auto step) { return step == 1; });
  if (is_plain && !is_converted(type)) {
    known.magic = ptx::TensorMap::kMagic;
    known.rank = rank;
    known.address = reinterpret_cast<uint64_t>(address);
    known.swizzle_bytes = swizzled_bytes(swizzle);
    std::copy_n(sizes, rank, known.sizes);
    for (cuuint32_t axis = 1; axis < rank; ++axis) known.strides[axis] = strides[axis - 1];
    std::copy_n(box, rank, known.box);
    static_assert(sizeof known <= sizeof *map);
    std::memcpy(static_cast<void*>(map), &known, sizeof known);
  }
  return CUDA_SUCCESS;
}
