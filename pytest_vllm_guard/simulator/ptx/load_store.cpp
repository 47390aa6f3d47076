// ld and st. Their operands are the address, then as many values as the detail says.
#include <atomic>

#include "decoder.h"
#include "formats.h"
#include "warp.h"

namespace ptx {
namespace {

template <typename T>
constexpr int kPlanes = sizeof(T) == 8 ? 2 : 1;

// Parameters and the like are read once for the whole warp.
bool is_same_for_all(const Plane* base, Address address, Mask lanes) {
  if (address.space == Space::kLocal || address.space == Space::kGeneric) return false;
  if (base->lane[first_of(lanes)] != base->lane[kLanes - 1 - __builtin_clz(lanes)]) return false;
  uint32_t differences = 0;
  for (const Plane* half = base; half <= base + (address.space == Space::kGlobal); ++half) {
    const uint32_t first = half->lane[first_of(lanes)];
    for (int lane = 0; lane < kLanes; ++lane) {
      differences |= (half->lane[lane] ^ first) & spread(lanes, lane);
    }
  }
  return !differences;
}

template <typename T>
uint32_t word_at(const char* bytes, int plane) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return static_cast<uint64_t>(value) >> 32 * plane;
}

template <typename T, Use kUse>
void load(Warp& warp, const Instruction& instruction, Mask lanes) {
  const Plane* base = &warp.operand(instruction, 0);
  const Address address = instruction.addresses[0];
  const uint32_t count = instruction.detail, size = count * sizeof(T);
  const char* common = nullptr;
  Memory::Pointers pointers;
  if (is_same_for_all(base, address, lanes)) {
    common = warp.memory->at(base, address, warp.index, first_of(lanes), size, kUse);
  } else {
    warp.memory->locate(base, address, warp.index, lanes, size, kUse, pointers);
  }
  for (uint32_t i = 0; i < count; ++i) {
    for (int plane = 0; plane < kPlanes<T>; ++plane) {
      Plane& result = (&warp.operand(instruction, 1 + i))[plane];
      if (common) {
        assign(result, filled_with(word_at<T>(common + i * sizeof(T), plane)), lanes);
        continue;
      }
      for_each_lane(lanes, [&](int lane) {
        result.lane[lane] = word_at<T>(pointers[lane] + i * sizeof(T), plane);
      });
    }
  }
}

template <typename T, Use kUse>
void store(Warp& warp, const Instruction& instruction, Mask lanes) {
  const uint32_t count = instruction.detail;
  Memory::Pointers pointers;
  warp.memory->locate(&warp.operand(instruction, 0), instruction.addresses[0], warp.index, lanes,
                      count * sizeof(T), kUse, pointers);
  for (uint32_t i = 0; i < count; ++i) {
    const Plane* source = &warp.operand(instruction, 1 + i);
    for_each_lane(lanes, [&](int lane) {
      T value = source->lane[lane];
      if constexpr (kPlanes<T> == 2) value |= T{source[1].lane[lane]} << 32;
      std::memcpy(pointers[lane] + i * sizeof(T), &value, sizeof value);
    });
  }
}

// Other blocks run on other threads of the host.
template <Handler kAccess, Use kUse>
void in_order(Warp& warp, const Instruction& instruction, Mask lanes) {
  warp.memory->note(is_write(kUse) ? Memory::kSignal : Memory::kPoll, instruction.addresses[0]);
  std::atomic_thread_fence(std::memory_order_seq_cst);
  kAccess(warp, instruction, lanes);
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (warp.watch) warp.watch->exchange(kUse);
}

template <typename T>
Handler access(bool loads, bool is_ordered, bool is_volatile) {
  using Unsigned = std::make_unsigned_t<T>;
  using enum Use;
  if (loads && is_volatile) return in_order<load<T, kVolatileRead>, kVolatileRead>;
  if (is_ordered || is_volatile) {
    return loads ? in_order<load<T, kOrderedRead>, kOrderedRead>
                 : in_order<store<Unsigned, kOrderedWrite>, kOrderedWrite>;
  }
  return loads ? load<T, kRead> : store<Unsigned, kWrite>;
}

}  // namespace

bool decode_load_store(Decoder& d) {
  const bool loads = d.is("ld");
  if (!loads && !d.is("st")) return false;
  const Space space = d.take_space();
  const bool is_ordered = take_ordering(d), is_volatile = d.take("volatile");
  d.ignore({"nc", "weak", "ca", "cg", "cs", "cv", "lu", "wb", "wt"});  // For caches.
  d.take_starting_with("L1::");
  const bool has_policy = d.take("L2::cache_hint");
  d.take_starting_with("L2::");
  const auto width = d.take_one_of({"v2", "v4", "v8"});
  const uint32_t count = width ? 2 << *width : 1;
  // Only cluster launch control uses 128 bits, and we keep its answer in the first half.
  const bool is_answer = loads && space == Space::kShared && d.take("b128");
  const Text type = is_answer ? "b64" : d.take_type(), first = d.take_operand(),
             second = d.take_operand();
  if (has_policy) d.take_operand();
  const int bits = bits_of(type);
  d.read_address(loads ? second : first, space);
  if ((loads ? d.write_vector(first, bits) : d.read_vector(second, bits)) != count) return false;
  const bool is_signed = type[0] == 's';
  const auto emit = [&](auto choose) {
    return d.emit(choose(loads, is_ordered, is_volatile), count);
  };
  switch (bits) {
    case 8:
      return emit(is_signed ? access<int8_t> : access<uint8_t>);
    case 16:
      return emit(is_signed ? access<int16_t> : access<uint16_t>);
    case 32:
      return emit(access<uint32_t>);
    case 64:
      return emit(access<uint64_t>);
    default:
      return false;
  }
}

}  // namespace ptx
