// How each of PTX's types is read from a lane, and written to one. Nothing here branches, so that
// the compiler can do a whole warp at once.
#pragma once

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "program.h"

namespace ptx {

template <typename To, typename From>
To reinterpret(From value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  std::memcpy(&result, &value, sizeof result);
  return result;
}

inline float float_of(uint32_t bits) { return reinterpret<float>(bits); }
inline uint32_t word_of(float value) { return reinterpret<uint32_t>(value); }

constexpr uint32_t kSign = 0x80000000;
constexpr uint32_t kInfinity = 0x7f800000;

// Of the floats around an exact value, the one whose last bit is set. Rounding that to a narrower
// type gives what rounding the exact value would.
inline float rounded_to_odd(float nearest, bool is_too_high, bool is_too_low) {
  const uint32_t bits = word_of(nearest);
  const bool is_inexact = (is_too_high | is_too_low) & ((bits & ~kSign) < kInfinity);
  return float_of(is_inexact ? (bits - (is_too_low == bits >> 31)) | 1 : bits);
}

// A format has a Value that instructions compute with, and Bits that a lane holds.
template <typename Type>
struct Integer {
  using Value = Type;
  using Bits = std::conditional_t<sizeof(Type) == 8, uint64_t, uint32_t>;
  static Value decode(Bits bits) { return bits; }
  static Bits encode(Value value) { return value; }
  static bool has_name(Text type) {
    const Text letters = std::is_signed_v<Type> ? "s" : "ub";
    return bits_of(type) == 8 * sizeof(Type) && letters.find(type[0]) != Text::npos &&
           type[1] != 'f';
  }
};

using U8 = Integer<uint8_t>;
using S8 = Integer<int8_t>;
using U16 = Integer<uint16_t>;
using S16 = Integer<int16_t>;
using U32 = Integer<uint32_t>;
using S32 = Integer<int32_t>;
using U64 = Integer<uint64_t>;
using S64 = Integer<int64_t>;

struct Predicate : U32 {
  static Value decode(Bits bits) { return bits & 1; }
};

struct F64 {
  using Value = double;
  using Bits = uint64_t;
  static Value decode(Bits bits) { return reinterpret<double>(bits); }
  static Bits encode(Value value) { return reinterpret<Bits>(value); }
  static bool has_name(Text type) { return type == "f64"; }
};

struct F32 {
  using Value = float;
  using Bits = uint32_t;
  static Value decode(Bits bits) { return float_of(bits); }
  static Bits encode(Value value) { return word_of(value); }
  static bool has_name(Text type) { return type == "f32"; }
};

// With `.ftz`, subnormal numbers are zero both going in and coming out.
struct FlushedF32 : F32 {
  static Bits flush(Bits bits) { return bits & kInfinity ? bits : bits & kSign; }
  static Value decode(Bits bits) { return float_of(flush(bits)); }
  static Bits encode(Value value) { return flush(word_of(value)); }
};

struct BF16 : F32 {
  static constexpr int kBits = 16;
  static Value decode(Bits bits) { return float_of(bits << 16); }
  static Bits encode(Value value) {
    const Bits bits = word_of(value);
    return (bits & ~kSign) > kInfinity ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  static bool has_name(Text type) { return type == "bf16"; }
};

// Tensor cores ignore the 13 low bits. A conversion rounds ties away from zero.
struct TF32 : F32 {
  static constexpr int kBits = 32;
  static constexpr Bits kKept = ~0u << 13;
  static Value decode(Bits bits) { return float_of(bits & kKept); }
  static Bits encode(Value value) {
    return (word_of(value) + (value != value ? 0 : 1 << 12)) & kKept;
  }
  static bool has_name(Text type) { return type == "tf32"; }
};

// Rounds to the nearest even number, up to the code `kLargest`. Codes from `kSpecial` on are an
// infinity or NaN.
template <int kExponent, int kMantissa, uint32_t kLargest, uint32_t kSpecial>
struct SmallFloat : F32 {
  static constexpr int kBits = 1 + kExponent + kMantissa;
  static constexpr int kDropped = 23 - kMantissa;
  static constexpr Bits kMagnitude = (1 << (kBits - 1)) - 1;
  static constexpr Bits kRebias = (128 - (1 << (kExponent - 1))) << 23;
  static constexpr Bits kSmallestNormal = kRebias + (1 << 23);

  static Value decode(Bits bits) {
    const Bits code = bits & kMagnitude, shifted = code << kDropped;
    const Bits subnormal = word_of(float_of(shifted + kSmallestNormal) - float_of(kSmallestNormal));
    const Bits finite = code >> kMantissa ? shifted + kRebias : subnormal;
    return float_of((code >= kSpecial ? shifted | kInfinity : finite) |
                    (bits << (32 - kBits) & kSign));
  }

  static Bits encode(Value value) {
    constexpr Bits kAligner = kSmallestNormal + (kDropped << 23);  // Adding it does the rounding.
    const Bits bits = word_of(value), size = bits & ~kSign;
    const Bits subnormal = word_of(float_of(size) + float_of(kAligner)) - kAligner;
    const Bits half = (1 << (kDropped - 1)) - 1 + (size >> kDropped & 1);
    const Bits code = size < kSmallestNormal ? subnormal : (size - kRebias + half) >> kDropped;
    return size > kInfinity ? kMagnitude
                            : std::min(code, Bits{kLargest}) | (bits & kSign) >> (32 - kBits);
  }
};

struct F16 : SmallFloat<5, 10, 0x7c00, 0x7c00> {
  static bool has_name(Text type) { return type == "f16"; }
};

// PTX only converts to these two with `.satfinite`.
struct E4M3 : SmallFloat<4, 3, 0x7e, 0x7f> {
  static bool has_name(Text type) { return type == "e4m3"; }
};

struct E5M2 : SmallFloat<5, 2, 0x7b, 0x7c> {
  static bool has_name(Text type) { return type == "e5m2"; }
};

// These three have no infinity and no NaN.
struct E2M1 : SmallFloat<2, 1, 7, 8> {
  static bool has_name(Text type) { return type == "e2m1"; }
};

struct E2M3 : SmallFloat<2, 3, 0x1f, 0x20> {
  static bool has_name(Text type) { return type == "e2m3"; }
};

struct E3M2 : SmallFloat<3, 2, 0x1f, 0x20> {
  static bool has_name(Text type) { return type == "e3m2"; }
};

// The types of block scales.
struct UE4M3 : E4M3 {
  static Value decode(Bits bits) { return E4M3::decode(bits & kMagnitude); }
};

struct UE8M0 : F32 {
  static constexpr int kBits = 8;
  static Value decode(Bits bits) {
    const Bits code = bits & 0xff;
    return float_of(code << 23 | Bits{code == 0 || code == 0xff} << 22);
  }
  static bool has_name(Text type) { return type == "ue8m0"; }
};

// Tensor cores multiply small integers as floats do, and only their sums need more bits.
inline uint32_t add_whole(int32_t sum, float product, bool saturates) {
  const int64_t exact = int64_t{sum} + static_cast<int32_t>(product);
  return saturates ? std::clamp<int64_t>(exact, INT32_MIN, INT32_MAX) : exact;
}

template <int kSize, bool kIsSigned>
struct SmallInteger : F32 {
  static constexpr int kBits = kSize;
  static Value decode(Bits bits) {
    return kIsSigned ? int32_t(bits << (32 - kBits)) >> (32 - kBits)
                     : int32_t(bits & ((1 << kBits) - 1));
  }
  static bool has_name(Text type) { return bits_of(type) == kBits && type[0] == "us"[kIsSigned]; }
};

// Calls `visit` with the one of these formats that `type` names. False if none does.
template <typename... Formats, typename Visit>
bool with_format(Text type, Visit visit) {
  return ((Formats::has_name(type) && visit(Formats{})) || ...);
}

template <typename Visit>
bool with_integer_format(Text type, Visit visit) {
  return with_format<U16, S16, U32, S32, U64, S64>(type, visit);
}

// `f16` for `f16x2`, and nothing for a type that is no pair.
inline Text half_of(Text type) {
  return type.ends_with("x2") ? type.substr(0, type.size() - 2) : "";
}

}  // namespace ptx
