// cvt, between integers and floats of every width.
#include <bit>
#include <cmath>
#include <limits>

#include "lanewise.h"

namespace ptx {
namespace {

constexpr auto kSame = [](auto value) { return value; };

float narrowed(double near, double lost = 0) {
  const float nearest = near;
  return rounded_to_odd(nearest, nearest - near > lost, nearest - near < lost);
}

// What to encode as a `To`, so that the value is rounded only once.
template <typename To>
struct RoundingOnce {
  template <typename T>
  auto operator()(T value) const {
    if constexpr (!std::is_same_v<To, F16> && !std::is_same_v<To, BF16>) {
      return value;
    } else if constexpr (std::is_same_v<T, float> || sizeof(T) < 4) {
      return static_cast<float>(value);
    } else if constexpr (std::is_integral_v<T> && sizeof(T) == 8) {
      const double low = value % (1 << 16), high = value - value % (1 << 16), near = high + low;
      return narrowed(near, low - (near - high));
    } else {
      return narrowed(value);
    }
  }
};

template <typename Visit>
bool with_any_integer(Text type, Visit visit) {
  return with_format<U8, S8>(type, visit) || with_integer_format(type, visit);
}

template <typename Visit>
bool with_any_float(Text type, bool flushes, Visit visit) {
  if (type == "f32" && flushes) return visit(FlushedF32());
  return with_format<F16, BF16, F32, F64>(type, visit);
}

// A float that is out of range saturates. NaN becomes 0, or the top bit if a type has 64 bits.
template <typename To, typename From>
To saturate(double whole) {
  using Limits = std::numeric_limits<To>;
  if constexpr (Limits::is_integer) {
    constexpr bool kIsWide = sizeof(To) == 8 || sizeof(typename From::Value) == 8;
    if (whole != whole) return kIsWide ? static_cast<To>(1ull << (8 * sizeof(To) - 1)) : 0;
    if (whole <= static_cast<double>(Limits::min())) return Limits::min();
    if (whole >= static_cast<double>(Limits::max())) return Limits::max();
  }
  return static_cast<To>(whole);
}

template <typename To, typename From>
bool decode_rounding(Decoder& d, int direction) {
  using T = typename To::Value;
  switch (direction) {
    case 0:
      return lanewise<To, From>(d, [](double a) { return saturate<T, From>(std::nearbyint(a)); });
    case 1:
      return lanewise<To, From>(d, [](double a) { return saturate<T, From>(std::trunc(a)); });
    case 2:
      return lanewise<To, From>(d, [](double a) { return saturate<T, From>(std::floor(a)); });
    default:
      return lanewise<To, From>(d, [](double a) { return saturate<T, From>(std::ceil(a)); });
  }
}

// Random bits are added to the first 13 of those that do not fit, and a carry rounds away from
// zero.
uint32_t to_half_by_chance(float value, uint32_t random) {
  const uint32_t nearest = F16::encode(value), size = nearest & F16::kMagnitude;
  if (!std::isfinite(value)) return nearest;
  const float exact = std::fabs(value);
  const uint32_t below = size - (F16::decode(size) > exact);
  const float low = F16::decode(below), step = std::ldexp(1.f, std::max<int>(below >> 10, 1) - 25);
  const bool carries = (exact - low) / step * 0x2000 + (random & 0x1fff) >= 0x2000;
  return (nearest ^ size) | (below + carries);
}

// A power of two, with no sign. The least is 2^-127, which as a float is subnormal.
template <bool kRoundsUp>
uint32_t to_scale(float value) {
  const uint32_t size = word_of(value) & ~kSign;
  const uint32_t code = (size + (kRoundsUp && size > 1 << 22 ? (1 << 23) - 1 : 0)) >> 23;
  return size > kInfinity ? 0xff : std::min(code, 0xfeu);
}

bool decode_to_scales(Decoder& d) {
  const auto convert = [&]<bool kUp>(std::bool_constant<kUp>) {
    return lanewise<U32, F32, F32>(
        d, [](float high, float low) { return to_scale<kUp>(high) << 8 | to_scale<kUp>(low); });
  };
  d.require({"satfinite"});
  return d.take("rp") ? convert(std::true_type()) : d.take("rz") && convert(std::false_type());
}

template <typename Format>
constexpr int kSlot = std::bit_ceil(unsigned{Format::kBits});

// Of two sources, the first becomes the high half.
bool decode_pair(Decoder& d, Text to, Text from) {
  if (to == "f16" && from == "f32" && d.take("rs")) {
    return lanewise<U32, F32, F32, U32>(d, [](float high, float low, uint32_t random) {
      return to_half_by_chance(high, random >> 16) << 16 | to_half_by_chance(low, random);
    });
  }
  if (to == "ue8m0") return from == "f32" && decode_to_scales(d);
  d.require({"rn"});
  if (from == "f32" && d.take("relu")) {
    return with_format<F16, BF16>(to, [&]<typename To>(To) {
      return lanewise<U32, F32, F32>(d, [](float high, float low) {
        return To::encode(high <= 0 ? 0 : high) << 16 | To::encode(low <= 0 ? 0 : low);
      });
    });
  }
  const auto from_floats = [&]<typename To>(To) {
    return from == "f32" && lanewise<U32, F32, F32>(d, [](float high, float low) {
             return To::encode(high) << kSlot<To> | To::encode(low);
           });
  };
  const auto from_pair = [&]<typename To, typename From>(To, From) {
    return lanewise<U32, U32>(d, [](uint32_t pair) {
      return To::encode(From::decode(pair >> kSlot<From>)) << kSlot<To> |
             To::encode(From::decode(pair));
    });
  };
  const auto widening = [&](auto half) {
    return from_floats(half) ||
           with_format<E4M3, E5M2, E2M1, E2M3, E3M2, UE8M0>(
               half_of(from), [&](auto narrow) { return from_pair(half, narrow); });
  };
  const auto narrowing = [&](auto narrow) {
    d.require({"satfinite"});
    return from_floats(narrow) || with_format<F16, BF16>(half_of(from), [&](auto half) {
             return from_pair(narrow, half);
           });
  };
  return with_format<F16, BF16>(to, widening) ||
         with_format<E4M3, E5M2, E2M1, E2M3, E3M2>(to, narrowing);
}

// Two integers are saturated, and pushed into the low end of a third.
bool decode_packing(Decoder& d, Text to) {
  d.require({"sat"});
  return d.take_type() == "b32" &&
         with_format<SmallInteger<8, true>, SmallInteger<8, false>, SmallInteger<4, true>,
                     SmallInteger<4, false>>(
             to, [&]<int kBits, bool kIsSigned>(SmallInteger<kBits, kIsSigned>) {
               return lanewise<U32, S32, S32, U32>(d, [](int32_t high, int32_t low, uint32_t rest) {
                 constexpr int32_t kMask = (1 << kBits) - 1, kLeast = -(kIsSigned << (kBits - 1));
                 const auto cut = [](int32_t a) {
                   return std::clamp(a, +kLeast, kLeast + kMask) & kMask;
                 };
                 return rest << 2 * kBits | cut(high) << kBits | cut(low);
               });
             });
}

}  // namespace

bool decode_conversion(Decoder& d) {
  if (!d.is("cvt")) return false;
  const Text to = d.take_type(), from = d.take_type();
  if (d.take("pack")) return from == "s32" && decode_packing(d, to);
  if (!half_of(to).empty()) return decode_pair(d, half_of(to), from);
  const bool flushes = d.take("ftz");
  if (to == "tf32" && from == "f32" && d.take("rn")) {
    return lanewise<U32, U32>(d, [](uint32_t a) {
      return (a & ~kSign) > kInfinity ? ~kSign & TF32::kKept
                                      : (a + 0xfff + (a >> 13 & 1)) & TF32::kKept;
    });
  }
  if (to == "tf32") return from == "f32" && d.take("rna") && lanewise<TF32, F32>(d, kSame);
  if (to == "bf16" && from == "f32" && d.take("rz")) {
    constexpr auto cut = [](float a) { return a != a ? 0x7fff : word_of(a) >> 16; };
    return flushes ? lanewise<U32, FlushedF32>(d, cut) : lanewise<U32, F32>(d, cut);
  }
  if (to == "f32" && from == "f32" && d.take("sat")) {
    constexpr auto saturated = [](float a) { return a > 0 ? std::min(a, 1.f) : 0.f; };
    return flushes ? lanewise<F32, FlushedF32>(d, saturated) : lanewise<F32, F32>(d, saturated);
  }
  if (const auto direction = d.take_one_of({"rni", "rzi", "rmi", "rpi"})) {
    if (to == from && bits_of(to) == 16) {
      return with_format<F16, BF16>(
          to, [&]<typename F>(F) { return decode_rounding<F, F>(d, *direction); });
    }
    if (to[0] != 'f') d.ignore({"sat"});  // An integer saturates anyway.
    const auto from_float = [&]<typename From>(From) {
      return with_format<U8, S8, U16, S16, U32, S32, U64, S64, F32, F64>(
          to, [&]<typename To>(To) { return decode_rounding<To, From>(d, *direction); });
    };
    return flushes ? with_format<FlushedF32>(from, from_float)
                   : with_format<F16, BF16, F32, F64>(from, from_float);
  }
  if (from == "s32" && bits_of(to) < 32 && d.take("sat")) {
    return with_format<U8, S8, U16, S16>(to, [&]<typename To>(To) {
      return lanewise<To, S32>(d, [](int32_t a) { return saturate<typename To::Value, F32>(a); });
    });
  }
  d.ignore({"rn"});
  const auto from_integer = [&]<typename From>(From) {
    const auto convert = [&]<typename To>(To) { return lanewise<To, From>(d, RoundingOnce<To>()); };
    return with_any_integer(to, convert) || with_format<F16, BF16, F32, F64>(to, convert);
  };
  return with_any_integer(from, from_integer) ||
         with_any_float(from, flushes, [&]<typename From>(From) {
           return with_any_float(to, flushes, [&]<typename To>(To) {
             return lanewise<To, From>(d, RoundingOnce<To>());
           });
         });
}

}  // namespace ptx
