// Integer arithmetic, logic and bit fields.
#include <bit>
#include <functional>

#include "lanewise.h"

namespace ptx {
namespace {

// Addresses make this the commonest instruction of 64 bits. It need not join the halves.
void add_wide(Warp& warp, const Instruction& instruction, Mask lanes) {
  const Plane *a = &warp.operand(instruction, 1), *b = &warp.operand(instruction, 2);
  Plane low, high;
  for (int lane = 0; lane < kLanes; ++lane) {
    low.lane[lane] = a[0].lane[lane] + b[0].lane[lane];
    high.lane[lane] = a[1].lane[lane] + b[1].lane[lane] + (low.lane[lane] < a[0].lane[lane]);
  }
  Plane* const result = &warp.operand(instruction, 0);
  assign(result[0], low, lanes);
  assign(result[1], high, lanes);
}

// The low bits of these depend neither on the sign nor on higher bits.
template <typename U>
bool decode_wrapping(Decoder& d) {
  using T = typename U::Value;
  if (d.is("add")) {
    return lanewise<U, U, U>(d, std::plus<>()) && (kWidth<U> < 64 || d.emit(add_wide));
  }
  if (d.is("sub")) return lanewise<U, U, U>(d, std::minus<>());
  if (d.is("neg")) return lanewise<U, U>(d, std::negate<>());
  if (d.is("and")) return lanewise<U, U, U>(d, std::bit_and<>());
  if (d.is("or")) return lanewise<U, U, U>(d, std::bit_or<>());
  if (d.is("xor")) return lanewise<U, U, U>(d, std::bit_xor<>());
  if (d.is("not")) return lanewise<U, U>(d, std::bit_not<>());
  if (d.is("mul") && d.take("lo")) return lanewise<U, U, U>(d, std::multiplies<>());
  if (d.is("mad") && d.take("lo")) {
    return lanewise<U, U, U, U>(d, [](T a, T b, T c) { return a * b + c; });
  }
  if (!d.is("shl")) return false;
  return lanewise<U, U, U32>(d, [](T a, uint32_t by) { return by < kWidth<U> ? a << by : 0; });
}

template <typename T>
using Doubled =
    std::conditional_t<sizeof(T) == 8,
                       std::conditional_t<std::is_signed_v<T>, __int128, unsigned __int128>,
                       std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>>;

template <typename I>
bool decode_product(Decoder& d) {
  using T = typename I::Value;
  using Wide = std::conditional_t<sizeof(T) == 2, U32, U64>;
  using W = typename Wide::Value;
  if (d.is("mul") && d.take("hi")) {
    return lanewise<I, I, I>(d, [](T a, T b) { return Doubled<T>{a} * b >> 8 * sizeof(T); });
  }
  if (d.take("hi")) {
    return lanewise<I, I, I, I>(
        d, [](T a, T b, T c) { return (Doubled<T>{a} * b >> 8 * sizeof(T)) + c; });
  }
  if (sizeof(T) == 8 || !d.take("wide")) return false;
  if (d.is("mul")) return lanewise<Wide, I, I>(d, [](T a, T b) { return Doubled<T>{a} * b; });
  return lanewise<Wide, I, I, Wide>(d, [](T a, T b, W c) { return Doubled<T>{a} * b + c; });
}

// Of a field's start or length, a card reads only the low byte if the value has 32 bits.
template <typename T>
uint32_t field_bound(uint32_t given) {
  return sizeof(T) == 8 ? std::min(given, 0xffu) : given & 0xff;
}

template <typename T>
T extract_field(T value, uint32_t start, uint32_t length) {
  constexpr uint32_t kSize = 8 * sizeof(T);
  start = field_bound<T>(start), length = field_bound<T>(length);
  if (!length) return 0;
  if (start >= kSize) return value >> (kSize - 1) >> 1;
  const uint32_t end = std::min(start + length, kSize);
  return static_cast<T>(std::make_unsigned_t<T>(value) << (kSize - end)) >> (kSize - end + start);
}

template <typename I>
bool decode_signed_or_not(Decoder& d) {
  using T = typename I::Value;
  using Unsigned = std::make_unsigned_t<T>;
  if (d.is("mul") || d.is("mad")) return decode_product<I>(d);
  if constexpr (std::is_same_v<I, S32>) {
    if (d.is("min") && d.take("relu")) {
      return lanewise<I, I, I>(d, [](T a, T b) { return std::max(std::min(a, b), 0); });
    }
    if (d.is("max") && d.take("relu")) {
      return lanewise<I, I, I>(d, [](T a, T b) { return std::max(std::max(a, b), 0); });
    }
  }
  if (d.is("min")) return lanewise<I, I, I>(d, [](T a, T b) { return a < b ? a : b; });
  if (d.is("max")) return lanewise<I, I, I>(d, [](T a, T b) { return a > b ? a : b; });
  if (d.is("abs")) return lanewise<I, I>(d, [](T a) { return a > 0 ? a : -Unsigned(a); });
  // A GPU does not trap on a division by zero. Its result is unspecified.
  if (d.is("div")) return lanewise<I, I, I>(d, [](T a, T b) { return b ? Doubled<T>{a} / b : -1; });
  if (d.is("rem")) return lanewise<I, I, I>(d, [](T a, T b) { return b ? Doubled<T>{a} % b : -1; });
  if (d.is("shr")) {
    return lanewise<I, I, U32>(d, [](T a, uint32_t by) -> T {
      return by < 8 * sizeof(T) ? a >> by : a >> (8 * sizeof(T) - 1) >> 1;
    });
  }
  if (d.is("popc")) return lanewise<U32, I>(d, [](Unsigned a) { return std::popcount(a); });
  if (d.is("clz")) return lanewise<U32, I>(d, [](Unsigned a) { return std::countl_zero(a); });
  if (d.is("bfind") && std::is_unsigned_v<T>) {
    if (d.take("shiftamt")) {
      return lanewise<U32, I>(d, [](Unsigned a) { return a ? std::countl_zero(a) : -1; });
    }
    return lanewise<U32, I>(d, [](Unsigned a) { return static_cast<int>(std::bit_width(a)) - 1; });
  }
  if (!d.is("bfe")) return false;
  return lanewise<I, I, U32, U32>(
      d, [](T a, uint32_t b, uint32_t c) { return extract_field(a, b, c); });
}

template <typename U>
bool decode_field_insertion(Decoder& d) {
  using T = typename U::Value;
  return lanewise<U, U, U, U32, U32>(d, [](T field, T into, uint32_t start, uint32_t length) {
    start = field_bound<T>(start), length = field_bound<T>(length);
    if (start >= kWidth<U>) return into;
    const T mask = (length < kWidth<U> ? (T{1} << length) - 1 : ~T{0}) << start;
    return (into & ~mask) | (field << start & mask);
  });
}

// Each nibble of `choice` picks one of the eight bytes, or with its top bit that byte's sign.
uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t choice) {
  uint32_t result = 0;
#pragma GCC unroll 4
  for (int place = 0; place < 4; ++place) {
    const uint32_t nibble = choice >> 4 * place;
    const uint32_t byte = (nibble & 4 ? high : low) >> 8 * (nibble & 3) & 0xff;
    result |= (nibble & 8 ? (byte >> 7) * 0xff : byte) << 8 * place;
  }
  return result;
}

bool decode_funnel_shift(Decoder& d) {
  using T = uint32_t;
  if (d.take("clamp")) {
    if (d.take("l")) {
      return lanewise<U32, U32, U32, U32>(d, [](T low, T high, T by) {
        return (uint64_t{high} << 32 | low) << std::min(by, 32u) >> 32;
      });
    }
    d.require({"r"});
    return lanewise<U32, U32, U32, U32>(
        d, [](T low, T high, T by) { return (uint64_t{high} << 32 | low) >> std::min(by, 32u); });
  }
  d.require({"wrap"});
  if (d.take("l")) {
    return lanewise<U32, U32, U32, U32>(
        d, [](T low, T high, T by) { return high << (by & 31) | low >> 1 >> (~by & 31); });
  }
  d.require({"r"});
  return lanewise<U32, U32, U32, U32>(
      d, [](T low, T high, T by) { return low >> (by & 31) | high << 1 << (~by & 31); });
}

bool decode_words(Decoder& d) {
  using T = uint32_t;
  if (d.is("shf")) return decode_funnel_shift(d);
  if (d.is("bmsk") && d.take("clamp")) {
    return lanewise<U32, U32, U32>(d, [](T start, T length) {
      return ((uint64_t{1} << std::min(length, 32u)) - 1) << std::min(start, 32u);
    });
  }
  if (d.is("prmt")) {
    return lanewise<U32, U32, U32, U32>(d, [](T a, T b, T c) { return permute_bytes(a, b, c); });
  }
  if (d.is("brev")) {
    return lanewise<U32, U32>(d, [](T a) {
      T result = 0;
      for (int bit = 0; bit < 32; ++bit) result |= (a >> bit & 1) << (31 - bit);
      return result;
    });
  }
  if (!d.is("lop3")) return false;
  return lanewise<U32, U32, U32, U32, U32>(d, [](T a, T b, T c, T table) {
    T result = 0;
#pragma GCC unroll 8
    for (int row = 0; row < 8; ++row) {
      result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c) & -(table >> row & 1);
    }
    return result;
  });
}

template <typename T, typename Function>
bool in_pairs(Decoder& d, Function) {
  return lanewise<U32, U32, U32>(d, [](uint32_t a, uint32_t b) {
    const uint16_t low = Function()(T(a), T(b)), high = Function()(T(a >> 16), T(b >> 16));
    return uint32_t{high} << 16 | low;
  });
}

template <typename T>
bool decode_pairs(Decoder& d) {
  if (d.is("add")) return in_pairs<T>(d, std::plus<>());
  if (!d.is("min") && !d.is("max")) return false;
  if (std::is_signed_v<T> && d.take("relu")) {
    if (d.is("min")) return in_pairs<T>(d, [](T a, T b) { return std::max<T>(std::min(a, b), 0); });
    return in_pairs<T>(d, [](T a, T b) { return std::max<T>(std::max(a, b), 0); });
  }
  if (d.is("min")) return in_pairs<T>(d, [](T a, T b) { return std::min(a, b); });
  return in_pairs<T>(d, [](T a, T b) { return std::max(a, b); });
}

}  // namespace

bool decode_integer(Decoder& d) {
  const Text type = d.next_type();
  const auto pairs = [&]<typename I>(I) { return decode_pairs<typename I::Value>(d); };
  if (with_format<U16, S16>(half_of(type), pairs)) return d.take_type(), true;
  const bool is_logic = d.is("and") || d.is("or") || d.is("xor") || d.is("not");
  const bool is_known = type == "pred"
                            ? is_logic && decode_wrapping<U32>(d)
                            : with_integer_format(type, [&]<typename I>(I) {
                                using U = Integer<typename I::Bits>;
                                if (d.is("bfi")) return decode_field_insertion<U>(d);
                                return decode_wrapping<U>(d) || decode_signed_or_not<I>(d) ||
                                       (type == "b32" && decode_words(d));
                              });
  if (is_known) d.take_type();
  return is_known;
}

}  // namespace ptx
