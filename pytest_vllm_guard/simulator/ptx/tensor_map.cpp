// A kernel's own changes to a tensor map: tensormap.replace and cp_fenceproxy.
#include "decoder.h"
#include "errors.h"
#include "warp.h"

namespace ptx {
namespace {

enum Field { kAddress, kRank, kBox, kSize, kStride, kStep, kType, kSwizzle, kInterleave, kFill };

constexpr uint32_t kMapBytes = 128;

void set_type(TensorMap& map, uint64_t code) {
  using enum TensorMap::Type;
  constexpr TensorMap::Type kTypes[] = {kU8,    kU16, kU32,      kS32,     kU64,  kS64,
                                        kF16,   kF32, kOther,    kF64,     kBf16, kOther,
                                        kOther, kU4,  kPaddedU4, kPaddedU6};
  if (code >= std::size(kTypes) || kTypes[code] == kOther)
    throw Unknown("a tensor map of this type");
  map.set_type(kTypes[code]);
}

void set(TensorMap& map, Field field, uint32_t axis, uint64_t value) {
  if (axis + (field == kStride) >= std::size(map.sizes)) throw Fault("a tensor map has five axes");
  switch (field) {
    case kAddress:
      map.address = value;
      return;
    case kRank:  // Only a kernel that makes a whole map sets this.
      map.magic = TensorMap::kMagic, map.rank = value + 1;
      return;
    case kBox:
      map.box[axis] = value;
      return;
    case kSize:
      map.sizes[axis] = value;
      return;
    case kStride:
      map.strides[axis + 1] = value;
      return;
    case kType:
      return set_type(map, value);
    case kSwizzle:
      if (value > 3) throw Unknown("a tensor map with this swizzle");
      map.swizzle_bytes = value ? 16 << value : 0;
      return;
    default:
      if (value != (field == kStep)) throw Unknown("a tensor map of this kind");
  }
}

// The operands are the map, the axis and the value. The detail is the field.
void replace(Warp& warp, const Instruction& instruction, Mask lanes) {
  const auto field = static_cast<Field>(instruction.detail);
  for (int lane : Lanes{lanes}) {
    char* const bytes = warp.memory->at(&warp.operand(instruction, 0), instruction.addresses[0],
                                        warp.index, lane, kMapBytes, Use::kModify);
    const Plane* value = &warp.operand(instruction, 2);
    set(*reinterpret_cast<TensorMap*>(bytes), field, warp.operand(instruction, 1).lane[lane],
        field == kAddress || field == kStride ? wide_address(value, {}, lane) : value->lane[lane]);
  }
}

// The operands are the lanes, the copy and the original.
void publish(Warp& warp, const Instruction& instruction, Mask lanes) {
  const auto map = [&](int index, Use use) {
    return warp.memory->at(&warp.operand(instruction, 1 + index), instruction.addresses[index],
                           warp.index, first_of(lanes), kMapBytes, use);
  };
  const char* const original = map(1, Use::kRead);
  std::memcpy(map(0, Use::kWrite), original, kMapBytes);
}

}  // namespace

bool decode_tensor_map(Decoder& d) {
  if (!d.is("tensormap")) return false;
  if (d.take("cp_fenceproxy")) {
    d.require({"global", "shared::cta", "tensormap::generic", "sync", "aligned"});
    take_ordering(d);
    d.gather();
    d.read_address(d.take_operand(), Space::kGlobal);
    d.read_address(d.take_operand(), Space::kShared);
    return parse_number(d.take_operand()) == kMapBytes && d.emit(publish);
  }
  d.require({"replace", "tile", "b1024"});
  const auto field = d.take_one_of({"global_address", "rank", "box_dim", "global_dim",
                                    "global_stride", "element_stride", "elemtype", "swizzle_mode",
                                    "interleave_layout", "fill_mode"});
  const int bits = bits_of(d.take_type());
  if (!field || bits != (*field == kAddress || *field == kStride ? 64 : 32)) return false;
  d.read_address(d.take_operand(), d.take_space());
  d.read(d.operands_left() == 2 ? d.take_operand() : "0");
  d.read(d.take_operand(), bits);
  return d.emit(replace, *field);
}

}  // namespace ptx
