// TMA: copies between shared memory and a tensor's box, or a plain range. Each ends when it is
// awaited.
#include <algorithm>
#include <atomic>

#include "cluster.h"
#include "decoder.h"
#include "errors.h"
#include "formats.h"

namespace ptx {
namespace {

constexpr uint32_t kChunk = 16;  // The bytes that a swizzle keeps together.
constexpr uint32_t kMapAlignment = 64;
constexpr uint32_t kBoxAlignment = 128;

// For a plain range, the tensor is its address and the first coordinate is its size.
enum Operand { kBox, kTensor, kBarrier, kBlocks, kCoordinates };

// The detail is the number of axes, which is 0 for a plain range, and these.
constexpr uint32_t kAxes = 7, kMulticast = 8, kInPair = 16, kFourRows = 32, kAdds = 64;
constexpr int kTypeShift = 8;  // A plain range that is added to has its type there.

// What one lane asks for.
struct Request {
  TensorMap map;  // Of rank 0 for a plain range.
  int32_t coordinates[5];
  Space space;
  uint32_t bytes;  // As a barrier counts them, with no padding.
  uint32_t rows;
  bool lists_rows, adds;  // If it lists rows, they are the coordinates after the first.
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
  Request request = {{},
                     {},
                     address.space,
                     0,
                     1,
                     bool(instruction.detail & kFourRows),
                     bool(instruction.detail & kAdds)};
  const TensorMap& map = request.map;
  uint32_t room;
  if (rank) {
    request.map = read_map(*warp.memory, wide_address(tensor, address, lane), rank);
    for (uint32_t axis = 0; axis < (request.lists_rows ? 5 : rank); ++axis) {
      request.coordinates[axis] = warp.operand(instruction, kCoordinates + axis).lane[lane];
    }
    for (uint32_t axis = 1; axis < rank; ++axis) request.rows *= map.box[axis];
    if (request.lists_rows && std::exchange(request.rows, 4) != 1) {
      throw Fault("a tensor map for single rows has a box of several");
    }
    request.bytes = request.rows * map.box[0] * map.bits() / 8;
    room = request.rows * map.box[0] * map.shared_bits() / 8;
  } else {
    request.map.type = static_cast<TensorMap::Type>(instruction.detail >> kTypeShift);
    request.map.address = address.space == Space::kShared
                              ? warp.shared_address(instruction, kTensor, lane)
                              : wide_address(tensor, address, lane);
    room = request.bytes = warp.operand(instruction, kCoordinates).lane[lane];
    if (request.bytes % kChunk) throw Fault("a bulk copy's size is no multiple of 16");
  }
  warp.memory->at(Space::kShared, warp.shared_address(instruction, kBox, lane), room,
                  rank ? kBoxAlignment : kChunk, 0, Use::kNone);
  return request;
}

template <typename F, typename Bits>
void add_each(char* sums, const char* terms, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += sizeof(Bits)) {
    const std::atomic_ref sum(*reinterpret_cast<Bits*>(sums + at));
    const auto term = F::decode(*reinterpret_cast<const Bits*>(terms + at));
    for (Bits old = sum; !sum.compare_exchange_weak(old, F::encode(F::decode(old) + term));)
      continue;
  }
}

void add(TensorMap::Type type, char* sums, const char* terms, int64_t bytes) {
  using enum TensorMap::Type;
  if (type == kF32) return add_each<F32, uint32_t>(sums, terms, bytes);
  if (type == kF16) return add_each<F16, uint16_t>(sums, terms, bytes);
  if (type == kBf16) return add_each<BF16, uint16_t>(sums, terms, bytes);
  if (type == kU32 || type == kS32) return add_each<U32, uint32_t>(sums, terms, bytes);
  throw Unknown("a bulk sum of this type");
}

// DeepGEMM's maps round a tensor's last row up to 16 bytes. No GPU can fault within those, so what
// lies past the allocation only reads as NaN.
void read_chunk(Memory& memory, Space space, uint64_t address, char* to, int64_t size) {
  const Use use = space == Space::kShared ? Use::kRead : Use::kPeek;
  try {
    std::memcpy(to, memory.at(space, address, size, 1, 0, use), size);
  } catch (const Fault&) {
    if (size == 1 || address % kChunk) throw;
    to[size - 1] = '\xff';
    read_chunk(memory, space, address, to, size - 1);
  }
}

// Moves the bytes from `first` to `end` of one chunk. A load fills the rest with zeros.
template <bool kLoads>
void move_chunk(Memory& memory, const Request& request, uint32_t chunk, uint64_t address,
                int64_t first, int64_t end) {
  if (!kLoads && first >= end) return;
  char* near =
      memory.at(Space::kShared, chunk, kChunk, kChunk, 0, kLoads ? Use::kWrite : Use::kRead);
  if (kLoads) std::memset(near, 0, kChunk);
  if (first >= end) return;
  if (kLoads) return read_chunk(memory, request.space, address + first, near + first, end - first);
  char* far = memory.at(request.space, address + first, end - first, 1, 0,
                        request.adds ? Use::kModify : Use::kWrite);
  if (request.adds) return add(request.map.type, far, near + first, end - first);
  std::memcpy(far, near + first, end - first);
}

// What lies outside the tensor is read as zero, and is not written.
template <bool kLoads>
void copy(Memory& memory, const Request& request, uint32_t box) {
  const TensorMap& map = request.map;
  const int32_t* const coordinates = request.coordinates;
  if (!map.rank) {
    memory.at(request.space, map.address, request.bytes, kChunk, 0, Use::kNone);
    for (uint32_t offset = 0; offset < request.bytes; offset += kChunk) {
      move_chunk<kLoads>(memory, request, box + offset, map.address + offset, 0, kChunk);
    }
    return;
  }
  const int64_t bits = map.bits(), row_bytes = map.box[0] * map.shared_bits() / 8;
  const int64_t tensor_row_bytes = map.sizes[0] * bits / 8,
                filled = kChunk * bits / map.shared_bits();
  if (filled < kChunk && !kLoads) throw Unknown("a bulk store of padded elements");
  for (uint32_t row = 0; row < request.rows; ++row) {
    uint64_t row_address = map.address;
    bool is_inside = true;
    for (uint32_t axis = 1, rest = row; axis < map.rank; rest /= map.box[axis++]) {
      const uint64_t index = request.lists_rows ? coordinates[1 + row]
                                                : int64_t{coordinates[axis]} + rest % map.box[axis];
      is_inside &= index < map.sizes[axis];
      row_address += index * map.strides[axis];
    }
    int64_t start = coordinates[0] * bits / 8;
    for (int64_t offset = 0; offset < row_bytes; offset += kChunk, start += filled) {
      const int64_t end = is_inside ? std::min(filled, tensor_row_bytes - start) : 0;
      move_chunk<kLoads>(memory, request,
                         swizzle(box + row * row_bytes + offset, map.swizzle_bytes),
                         row_address + start, std::max<int64_t>(-start, 0), end);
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

// For the detail. A tensor's type is in its map.
uint32_t take_sum(Decoder& d, bool is_of_a_tensor) {
  using enum TensorMap::Type;
  d.require({"add", "bulk_group"});
  if (is_of_a_tensor) return kAdds;
  const Text name = d.take_type();
  if (bits_of(name) == 16) d.require({"noftz"});
  const std::map<Text, TensorMap::Type> types = {
      {"u32", kU32}, {"s32", kS32}, {"f16", kF16}, {"bf16", kBf16}, {"f32", kF32}};
  if (!types.contains(name)) d.reject("." + std::string(name));
  return kAdds | static_cast<uint32_t>(types.at(name)) << kTypeShift;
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
  const uint32_t sum = d.take("reduce") ? take_sum(d, last_axis >= 0) : 0;
  const bool lists_rows = last_axis == 1 && d.take_one_of({"tile::gather4", "tile::scatter4"});
  const auto stores = sum ? 1 : d.take_one_of({"mbarrier::complete_tx::bytes", "bulk_group"});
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
  if (d.read_vector(numbers) != (lists_rows ? 5 : std::max(rank, 1u))) return false;
  if (d.take("L2::cache_hint")) d.take_operand();
  return d.emit(*stores ? store : load, rank | sum | lists_rows * kFourRows |
                                            is_multicast * kMulticast |
                                            d.take("cta_group::2") * kInPair);
}

}  // namespace ptx
