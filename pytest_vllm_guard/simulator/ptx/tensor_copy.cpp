// TMA: copies between shared memory and a tensor's box, or a plain range. Each ends when it is
// awaited.
#include <algorithm>

#include "cluster.h"
#include "decoder.h"
#include "errors.h"

namespace ptx {
namespace {

constexpr uint32_t kChunk = 16;  // The bytes that a swizzle keeps together.
constexpr uint32_t kMapAlignment = 64;
constexpr uint32_t kBoxAlignment = 128;

// For a plain range, the tensor is its address and the first coordinate is its size.
enum Operand { kBox, kTensor, kBarrier, kBlocks, kCoordinates };

// The detail is the number of axes, which is 0 for a plain range, and these.
constexpr uint32_t kAxes = 7, kMulticast = 8, kInPair = 16;

// What one lane asks for.
struct Request {
  TensorMap map;  // Of rank 0 for a plain range.
  int32_t coordinates[5];
  Space space;
  uint32_t bytes;
};

TensorMap read_map(Memory& memory, uint64_t address, uint32_t rank) {
  char bytes[2 * kMapAlignment];
  for (uint32_t half : {0u, kMapAlignment}) {
    std::memcpy(
        bytes + half,
        memory.at(Space::kGeneric, address + half, kMapAlignment, kMapAlignment, 0, Use::kPeek),
        kMapAlignment);
  }
  TensorMap map;
  std::memcpy(&map, bytes, sizeof map);
  if (map.magic != TensorMap::kMagic) throw Unknown("a tensor map of this kind");
  if (map.rank != rank) throw Fault("a tensor map has another number of axes");
  return map;
}

Request read_request(Warp& warp, const Instruction& instruction, int lane) {
  const Address address = instruction.addresses[kTensor];
  const Plane* tensor = &warp.operand(instruction, kTensor);
  const uint32_t rank = instruction.detail & kAxes;
  Request request = {{}, {}, address.space, 0};
  if (rank) {
    request.map = read_map(*warp.memory, wide_address(tensor, address, lane), rank);
    request.bytes = request.map.strides[0];
    for (uint32_t axis = 0; axis < rank; ++axis) {
      request.coordinates[axis] = warp.operand(instruction, kCoordinates + axis).lane[lane];
      request.bytes *= request.map.box[axis];
    }
  } else {
    request.map.address = address.space == Space::kShared
                              ? warp.shared_address(instruction, kTensor, lane)
                              : wide_address(tensor, address, lane);
    request.bytes = warp.operand(instruction, kCoordinates).lane[lane];
    if (request.bytes % kChunk) throw Fault("a bulk copy's size is no multiple of 16");
  }
  warp.memory->at(Space::kShared, warp.shared_address(instruction, kBox, lane), request.bytes,
                  rank ? kBoxAlignment : kChunk, 0, Use::kNone);
  return request;
}

// Moves the bytes from `first` to `end` of one chunk. A load fills the rest with zeros.
template <bool kLoads>
void move_chunk(Memory& memory, uint32_t chunk, Space space, uint64_t address, int64_t first,
                int64_t end) {
  if (!kLoads && first >= end) return;
  char* near =
      memory.at(Space::kShared, chunk, kChunk, kChunk, 0, kLoads ? Use::kWrite : Use::kRead);
  if (kLoads) std::memset(near, 0, kChunk);
  if (first >= end) return;
  const Use reading = space == Space::kShared ? Use::kRead : Use::kPeek;
  char* far = memory.at(space, address + first, end - first, 1, 0, kLoads ? reading : Use::kWrite);
  std::memcpy(kLoads ? near + first : far, kLoads ? far : near + first, end - first);
}

// What lies outside the tensor is read as zero, and is not written.
template <bool kLoads>
void copy(Memory& memory, const Request& request, uint32_t box) {
  const auto& [map, coordinates, space, bytes] = request;
  if (!map.rank) {
    memory.at(space, map.address, bytes, kChunk, 0, Use::kNone);
    for (uint32_t offset = 0; offset < bytes; offset += kChunk) {
      move_chunk<kLoads>(memory, box + offset, space, map.address + offset, 0, kChunk);
    }
    return;
  }
  const int64_t element = map.strides[0], row_bytes = map.box[0] * element;
  const int64_t tensor_row_bytes = map.sizes[0] * element;
  for (uint32_t row = 0; row < bytes / row_bytes; ++row) {
    uint64_t row_address = map.address;
    bool is_inside = true;
    for (uint32_t axis = 1, rest = row; axis < map.rank; rest /= map.box[axis++]) {
      const uint64_t index = int64_t{coordinates[axis]} + rest % map.box[axis];
      is_inside &= index < map.sizes[axis];
      row_address += index * map.strides[axis];
    }
    for (int64_t offset = 0; offset < row_bytes; offset += kChunk) {
      const int64_t start = coordinates[0] * element + offset;
      const int64_t end = is_inside ? std::min<int64_t>(kChunk, tensor_row_bytes - start) : 0;
      move_chunk<kLoads>(memory, swizzle(box + row * row_bytes + offset, map.swizzle_bytes),
                         Space::kGlobal, row_address + start, std::max<int64_t>(-start, 0), end);
    }
  }
}

void load(Warp& warp, const Instruction& instruction, Mask lanes) {
  for (int lane : Lanes{lanes}) {
    const Request request = read_request(warp, instruction, lane);
    const uint32_t box = warp.shared_address(instruction, kBox, lane);
    const uint32_t barrier = warp.shared_address(instruction, kBarrier, lane);
    const Mask ranks = instruction.detail & kMulticast
                           ? warp.operand(instruction, kBlocks).lane[lane] & 0xffff
                           : 1u << rank_of(box);
    for (uint32_t rank : Lanes{ranks}) {
      // In a pair of blocks, the barrier's address says which of the two is told.
      const uint32_t told =
          instruction.detail & kInPair ? (rank & ~1u) | (rank_of(barrier) & 1) : rank;
      warp.cluster->backlog.add(
          warp, instruction,
          {.work = [=, &warp] { copy<true>(*warp.memory, request, in_block(rank, box)); },
           .barrier = &Mbarrier::at(warp, in_block(told, barrier)),
           .bytes = -int32_t(request.bytes)});
    }
  }
}

void store(Warp& warp, const Instruction& instruction, Mask lanes) {
  for (int lane : Lanes{lanes}) {
    const Request request = read_request(warp, instruction, lane);
    const uint32_t box = warp.shared_address(instruction, kBox, lane);
    warp.cluster->backlog.add_store(warp, instruction, lane,
                                    [=, &warp] { copy<false>(*warp.memory, request, box); });
  }
}

void commit(Warp& warp, const Instruction&, Mask lanes) {
  for (int lane : Lanes{lanes}) ++warp.committed_stores[lane];
}

void wait(Warp& warp, const Instruction& instruction, Mask lanes) {
  warp.cluster->backlog.finish_stores(warp, lanes, instruction.detail);
}

}  // namespace

bool decode_tensor_copy(Decoder& d) {
  if (!d.is("cp") || !d.take("bulk")) return false;
  d.require({"async"});
  if (d.take("commit_group")) return d.emit(commit);
  if (d.take("wait_group")) return d.ignore({"read"}), d.emit(wait, parse_number(d.take_operand()));
  if (d.take("prefetch")) return d.take_the_rest(), emit_nothing(d);
  const Space far = d.take("global") ? Space::kGlobal : Space::kShared;
  d.ignore({"tile", "cta_group::1"});
  const auto last_axis = d.take("tensor") ? d.take_one_of({"1d", "2d", "3d", "4d", "5d"}) : -1;
  const auto stores = d.take_one_of({"mbarrier::complete_tx::bytes", "bulk_group"});
  if (!last_axis || !stores || d.take_space() != Space::kShared) return false;
  if (far == Space::kShared) d.require({"shared::cluster"});
  const uint32_t rank = *last_axis + 1;
  Text box = d.take_operand(), tensor = d.take_operand();
  if (*stores) std::swap(box, tensor);
  const auto parts = split(tensor.substr(1, tensor.size() - 2), ",");
  if (parts.size() != (rank ? 2 : 1)) return false;
  const Text numbers = rank ? parts[1] : d.take_operand();
  const bool is_multicast = d.take("multicast::cluster");
  d.read_address(box, Space::kShared);
  d.read_address(rank ? "[" + std::string(parts[0]) + "]" : std::string(tensor), far);
  d.read_address(*stores ? "[0]" : d.take_operand(), Space::kShared);
  d.read(is_multicast ? d.take_operand() : "0");
  if (d.read_vector(numbers) != std::max(rank, 1u)) return false;
  if (d.take("L2::cache_hint")) d.take_operand();
  return d.emit(*stores ? store : load,
                rank | is_multicast * kMulticast | d.take("cta_group::2") * kInPair);
}

}  // namespace ptx
