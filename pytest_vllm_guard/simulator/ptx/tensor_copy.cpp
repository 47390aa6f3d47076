// TMA: copies of a box between a tensor and shared memory. Each is complete when it is issued.
#include <algorithm>

#include "decoder.h"
#include "errors.h"
#include "mbarrier.h"

namespace ptx {
namespace {

constexpr uint32_t kChunk = 16;  // The bytes that a swizzle keeps together.
constexpr uint32_t kMapAlignment = 64;
constexpr uint32_t kBoxAlignment = 128;

// The operands are the box in shared memory, the map, a coordinate for each axis, and for a load
// the barrier. The detail is the number of axes.
constexpr int kBox = 0, kMap = 1, kCoordinates = 2;

TensorMap read_map(Warp& warp, const Instruction& instruction, int lane) {
  const uint64_t address = wide_address(&warp.operand(instruction, kMap), {}, lane);
  TensorMap map;
  std::memcpy(&map, warp.memory->at(Space::kGeneric, address, sizeof map, kMapAlignment, 0),
              sizeof map);
  if (map.magic != TensorMap::kMagic) throw Unknown("a tensor map of this kind");
  if (map.rank != instruction.detail) throw Fault("a tensor map has another number of axes");
  return map;
}

// Returns the box's size. What lies outside the tensor is read as zero, and is not written.
template <bool kLoads>
uint32_t copy_box(Warp& warp, const Instruction& instruction, int lane) {
  const TensorMap map = read_map(warp, instruction, lane);
  const auto coordinate = [&](uint32_t axis) -> int64_t {
    return static_cast<int32_t>(warp.operand(instruction, kCoordinates + axis).lane[lane]);
  };
  const int64_t element = map.strides[0], row_bytes = map.box[0] * element;
  const int64_t tensor_row_bytes = map.sizes[0] * element;
  uint32_t rows = 1;
  for (uint32_t axis = 1; axis < map.rank; ++axis) rows *= map.box[axis];
  const uint32_t box = warp.operand(instruction, kBox).lane[lane] + instruction.addresses[0].offset;
  warp.memory->at(Space::kShared, box, rows * row_bytes, kBoxAlignment, 0);
  for (uint32_t row = 0; row < rows; ++row) {
    uint64_t row_address = map.address;
    bool is_inside = true;
    for (uint32_t axis = 1, rest = row; axis < map.rank; rest /= map.box[axis++]) {
      const uint64_t index = coordinate(axis) + rest % map.box[axis];
      is_inside &= index < map.sizes[axis];
      row_address += index * map.strides[axis];
    }
    for (int64_t offset = 0; offset < row_bytes; offset += kChunk) {
      char* chunk =
          warp.memory->shared(swizzle(box + row * row_bytes + offset, map.swizzle_bytes), kChunk);
      if (kLoads) std::memset(chunk, 0, kChunk);
      const int64_t start = coordinate(0) * element + offset;
      const int64_t first = std::max<int64_t>(start, 0),
                    end = std::min(start + kChunk, tensor_row_bytes);
      if (!is_inside || first >= end) continue;
      char* tensor = warp.memory->at(Space::kGlobal, row_address + first, end - first, 1, 0);
      char* part = chunk + (first - start);
      std::memcpy(kLoads ? part : tensor, kLoads ? tensor : part, end - first);
    }
  }
  return rows * row_bytes;
}

void load(Warp& warp, const Instruction& instruction, Mask lanes) {
  for (int lane : Lanes{lanes}) {
    const int32_t bytes = copy_box<true>(warp, instruction, lane);
    Mbarrier::at(warp, instruction, kCoordinates + instruction.detail, 1, lane)
        .count(warp, 0, -bytes);
  }
}

void store(Warp& warp, const Instruction& instruction, Mask lanes) {
  for (int lane : Lanes{lanes}) copy_box<false>(warp, instruction, lane);
}

}  // namespace

bool decode_tensor_copy(Decoder& d) {
  if (!d.is("cp") || !d.take("bulk")) return false;
  d.require({"async"});
  if (d.take("commit_group")) return emit_nothing(d);
  if (d.take("wait_group")) return d.ignore({"read"}), d.take_operand(), emit_nothing(d);
  d.require({"tensor", "global"});
  d.ignore({"tile"});
  const auto last_axis = d.take_one_of({"1d", "2d", "3d", "4d", "5d"});
  const auto stores = d.take_one_of({"mbarrier::complete_tx::bytes", "bulk_group"});
  if (!last_axis || !stores || d.take_space() != Space::kShared) return false;
  Text box = d.take_operand(), tensor = d.take_operand();
  if (*stores) std::swap(box, tensor);
  const auto parts = split(tensor.substr(1, tensor.size() - 2), ",");
  if (parts.size() != 2) return false;
  d.read_address(box, Space::kShared);
  d.read(parts[0], 64);
  const size_t rank = d.read_vector(parts[1]);
  if (!*stores) d.read_address(d.take_operand(), Space::kShared);
  if (d.take("L2::cache_hint")) d.take_operand();
  return rank == *last_axis + 1u && d.emit(*stores ? store : load, rank);
}

}  // namespace ptx
