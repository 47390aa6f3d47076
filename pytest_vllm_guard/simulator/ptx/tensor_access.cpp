// A warp's own use of tensor memory: tcgen05.alloc, dealloc, ld and st. Each ends as it is issued.
#include <string>

#include "decoder.h"
#include "errors.h"
#include "warp.h"

namespace ptx {
namespace {

void allocate(Warp& warp, const Instruction& instruction, Mask lanes) {
  const int lane = first_of(lanes);
  const uint32_t first = warp.memory->tensors.allocate(warp.operand(instruction, 2).lane[lane]);
  std::memcpy(warp.memory->at(&warp.operand(instruction, 1), instruction.addresses[0], warp.index,
                              lane, sizeof first, Use::kWrite),
              &first, sizeof first);
}

void deallocate(Warp& warp, const Instruction& instruction, Mask lanes) {
  warp.memory->tensors.deallocate(warp.operand(instruction, 1).lane[first_of(lanes)],
                                  warp.operand(instruction, 2).lane[first_of(lanes)]);
}

void relinquish(Warp& warp, const Instruction&, Mask) { warp.memory->tensors.forbid_allocations(); }

// By the lanes and the bits of each that one repetition moves. The last moves two such blocks.
enum Shape { k32x32, k16x64, k16x128, k16x256, k16x32Twice };
constexpr uint32_t kRegistersOf[] = {1, 1, 2, 4, 1}, kColumnsOf[] = {1, 2, 4, 8, 1};

struct Cell {
  uint32_t lane, column;
};

template <Shape kShape>
constexpr Cell cell_of(uint32_t thread, uint32_t index) {
  switch (kShape) {
    case k16x64:
      return {thread / 4 + thread % 2 * 8, 2 * index + thread / 2 % 2};
    case k16x128:
      return {thread / 4 + index % 2 * 8, index / 2 * 4 + thread % 4};
    case k16x256:
      return {thread / 4 + index / 2 % 2 * 8, index / 4 * 8 + thread % 4 * 2 + index % 2};
    default:
      return {kShape == k32x32 ? thread : thread % 16, index};
  }
}

// The operands after the lanes. The detail is the number of registers.
enum Operand { kAddress = 1, kSecondBlock, kRegisters };

// A packed register is the low halves of two columns.
template <Shape kShape, bool kLoads, bool kIsPacked>
void move(Warp& warp, const Instruction& instruction, Mask lanes) {
  if (lanes != kAllLanes) throw Fault("only a part of a warp accesses tensor memory");
  const Plane& given = warp.operand(instruction, kAddress);
  const TensorAddress address(given.lane[0] + instruction.addresses[0].offset);
  // DeepGEMM leaves the quarter out, since a warp can reach only its own.
  const uint32_t quarter = warp.index % kQuarters;
  const uint32_t first_lane = address.lane - (address.lane < kLanes ? 0 : quarter * kLanes);
  if (first_lane && (kShape == k32x32 || first_lane != 16)) {
    throw Fault("out-of-bounds access: lane " + std::to_string(address.lane) +
                " of tensor memory does not start the warp's own");
  }
  constexpr uint32_t kStep = 1 + kIsPacked;
  const uint32_t width = instruction.detail / kRegistersOf[kShape] * kColumnsOf[kShape] * kStep;
  const uint32_t second = address.column + warp.operand(instruction, kSecondBlock).lane[0];
  Plane* const blocks[] = {warp.memory->tensors.columns(quarter, address.column, width),
                           warp.memory->tensors.columns(quarter, second, width)};
  for (uint32_t index = 0; index < instruction.detail; ++index) {
    Plane& value = warp.operand(instruction, kRegisters + index);
    if constexpr (kShape == k32x32 && !kIsPacked) {
      (kLoads ? value : blocks[0][index]) = kLoads ? blocks[0][index] : value;
      continue;
    }
    for (uint32_t thread = 0; thread < kLanes; ++thread) {
      const auto [lane, column] = cell_of<kShape>(thread, index);
      Plane* const columns = blocks[thread / 16] + column * kStep;
      uint32_t &own = value.lane[thread], &low = columns[0].lane[first_lane + lane],
               &high = columns[kIsPacked].lane[first_lane + lane];
      if (kLoads) {
        own = kIsPacked ? (low & 0xffff) | high << 16 : low;
      } else {
        high = own >> 16, low = kIsPacked ? own & 0xffff : own;
      }
    }
  }
}

template <bool kLoads, bool kIsPacked>
constexpr Handler kMoves[] = {move<k32x32, kLoads, kIsPacked>, move<k16x64, kLoads, kIsPacked>,
                              move<k16x128, kLoads, kIsPacked>, move<k16x256, kLoads, kIsPacked>,
                              move<k16x32Twice, kLoads, kIsPacked>};

template <bool kLoads>
bool decode_transfer(Decoder& d) {
  const auto shape = d.take_one_of({"32x32b", "16x64b", "16x128b", "16x256b", "16x32bx2"});
  const auto repetitions = d.take_starting_with("x");
  if (!shape || !repetitions || d.take_type() != "b32") return false;
  const Text results = kLoads ? d.take_operand() : "";
  d.read_address(d.take_operand(), Space::kShared);  // It too has 32 bits.
  d.read(*shape == k16x32Twice ? d.take_operand() : "0");
  const size_t count = kLoads ? d.write_vector(results) : d.read_vector(d.take_operand());
  const bool is_packed = d.take(kLoads ? "pack::16b" : "unpack::16b");
  return count == parse_number(*repetitions) * kRegistersOf[*shape] &&
         d.emit((is_packed ? kMoves<kLoads, true> : kMoves<kLoads, false>)[*shape], count);
}

}  // namespace

bool decode_tensor_access(Decoder& d) {
  if (!d.is("tcgen05")) return false;
  if (d.take_one_of({"fence::before_thread_sync", "fence::after_thread_sync"})) {
    return emit_nothing(d);
  }
  if (!d.take("sync")) return false;
  d.require({"aligned"});
  d.gather();
  if (d.take_one_of({"wait::ld", "wait::st"})) return emit_nothing(d);
  if (d.take("ld")) return decode_transfer<true>(d);
  if (d.take("st")) return decode_transfer<false>(d);
  // In a pair, a warp of each block does the same to its own memory.
  if (!d.take_one_of({"cta_group::1", "cta_group::2"})) return false;
  if (d.take("relinquish_alloc_permit")) return d.emit(relinquish);
  const auto frees = d.take_one_of({"alloc", "dealloc"});
  if (!frees || d.take_type() != "b32") return false;
  *frees ? d.read(d.take_operand()) : d.read_address(d.take_operand(), d.take_space());
  d.read(d.take_operand());
  return d.emit(*frees ? deallocate : allocate);
}

}  // namespace ptx
