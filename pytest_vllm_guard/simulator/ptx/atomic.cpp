// atom and red. Their operands are the address, then a result and two sources for each element.
#include "lanewise.h"

namespace ptx {
namespace {

enum Operation { kAdd, kMin, kMax, kAnd, kOr, kXor, kExchange, kSwapIfEqual, kUp, kDown };

constexpr int kOperationBits = 4;  // Of the detail. The count of elements lies above.

template <typename T>
T updated(Operation operation, T old, T b, T c) {
  if constexpr (std::is_integral_v<T>) {
    using Unsigned = std::make_unsigned_t<T>;
    switch (operation) {
      case kAdd:
        return Unsigned(old) + Unsigned(b);
      case kMin:
        return std::min(old, b);
      case kMax:
        return std::max(old, b);
      case kAnd:
        return old & b;
      case kOr:
        return old | b;
      case kXor:
        return old ^ b;
      case kExchange:
        return b;
      case kSwapIfEqual:
        return old == b ? c : old;
      case kUp:
        return old >= b ? 0 : Unsigned(old) + 1;
      case kDown:
        return old == 0 || old > b ? b : Unsigned(old) - 1;
    }
  }
  return old + b;
}

// Memory holds 16 bits of these, where a lane has 32.
template <typename F>
struct Narrow : F {
  using Bits = uint16_t;
};

template <typename Half>
struct Pair : U32 {
  struct Value {
    float low, high;
    Value operator+(Value other) const { return {low + other.low, high + other.high}; }
  };
  static Value decode(Bits bits) { return {Half::decode(bits), Half::decode(bits >> 16)}; }
  static Bits encode(Value value) {
    return Half::encode(value.low) | Half::encode(value.high) << 16;
  }
};

// Blocks run on several threads of the host, so the host's own atomics do the work.
template <typename F>
void modify(Warp& warp, const Instruction& instruction, Mask lanes) {
  using Bits = typename F::Bits;
  const auto operation = Operation(instruction.detail % (1 << kOperationBits));
  const uint32_t count = instruction.detail >> kOperationBits;
  Memory::Pointers pointers;
  warp.memory->locate(&warp.operand(instruction, 0), instruction.addresses[0], warp.index, lanes,
                      count * sizeof(Bits),
                      operation == kExchange ? Use::kOrderedWrite : Use::kModify, pointers);
  if (warp.watch) warp.watch->exchange(Use::kModify);
  if (instruction.operands[1] != kSink) warp.memory->note(Memory::kPoll, instruction.addresses[0]);
  for (int lane : Lanes{lanes}) {
    Bits olds[8];  // A result may be the source of a later element.
    for (uint32_t i = 0; i < count; ++i) {
      const auto b = value_in<F>(&warp.operand(instruction, 2 + 3 * i), lane);
      const auto c = value_in<F>(&warp.operand(instruction, 3 + 3 * i), lane);
      Bits *const place = reinterpret_cast<Bits*>(pointers[lane]) + i, &old = olds[i];
      old = __atomic_load_n(place, __ATOMIC_RELAXED);
      Bits fresh;
      do {
        fresh = F::encode(updated(operation, F::decode(old), b, c));
      } while (!__atomic_compare_exchange_n(place, &old, fresh, true, __ATOMIC_SEQ_CST,
                                            __ATOMIC_RELAXED));
      if (fresh != old) warp.memory->note(Memory::kSignal, instruction.addresses[0]);
    }
    for (uint32_t i = 0; i < count; ++i) {
      Plane* const result = &warp.operand(instruction, 1 + 3 * i);
      result[0].lane[lane] = olds[i];
      if constexpr (kWidth<F> == 64) result[1].lane[lane] = olds[i] >> 32;
    }
  }
}

}  // namespace

bool take_ordering(Decoder& d) {
  const bool has_scope = d.take_one_of({"cta", "cluster", "gpu", "sys"}).has_value();
  const bool releases = d.instruction().releases =
      d.take_one_of({"release", "acq_rel"}).has_value();
  return releases || d.take_one_of({"relaxed", "acquire"}) || has_scope;
}

bool decode_atomic(Decoder& d) {
  if (!d.is("atom") && !d.is("red")) return false;
  take_ordering(d);
  const Space space = d.take_space();
  const auto operation =
      d.take_one_of({"add", "min", "max", "and", "or", "xor", "exch", "cas", "inc", "dec"});
  if (!operation || space == Space::kLocal || space == Space::kParameter) return false;
  const auto width = d.take_one_of({"v2", "v4", "v8"});
  const uint32_t count = width ? 2 << *width : 1;
  const Text type = d.take_type();
  const auto results = d.is("atom") ? elements_of(d.take_operand()) : std::vector<Text>(count, "_");
  d.read_address(d.take_operand(), space);
  const auto sources = elements_of(d.take_operand());
  const Text replacement = *operation == kSwapIfEqual ? d.take_operand() : "0";
  if (results.size() != count || sources.size() != count) return false;
  for (uint32_t i = 0; i < count; ++i) {
    d.write(results[i], bits_of(type));
    d.read(sources[i], bits_of(type));
    d.read(replacement, bits_of(type));
  }
  const auto emit = [&]<typename F>(F) {
    return d.emit(modify<F>, count << kOperationBits | *operation);
  };
  if (with_format<U32, S32, U64, S64>(type, emit)) return true;
  if (type == "b16") return emit(Narrow<U16>());
  if (*operation != kAdd) return false;
  if (d.take("noftz")) {
    return with_format<F16, BF16>(type, [&]<typename F>(F) { return emit(Narrow<F>()); }) ||
           with_format<F16, BF16>(half_of(type), [&]<typename F>(F) { return emit(Pair<F>()); });
  }
  // Only in shared memory does a sum keep subnormal numbers.
  return type == "f32" && space != Space::kShared ? emit(FlushedF32())
                                                  : with_format<F32, F64>(type, emit);
}

}  // namespace ptx
