// Floating-point arithmetic, rounded to the nearest. Approximations are closer than a GPU's.
#include <cfloat>
#include <cmath>
#include <functional>

#include "lanewise.h"

namespace ptx {
namespace {

// Within 2 units in the last place. Unlike the C library's, it can be vectorised.
float power_of_two(float x) {
  constexpr float kRounder = 0x1.8p23f;
  const float bounded = x < -160.0f ? -160.0f : x > 130.0f ? 130.0f : x;
  const float shifted = bounded + kRounder;
  const int32_t whole = word_of(shifted) - word_of(kRounder);
  const float t = (bounded - (shifted - kRounder)) * 0.69314718056f;
  const float series =
      1 +
      t * (1 + t * (1 / 2.f + t * (1 / 6.f + t * (1 / 24.f + t * (1 / 120.f + t * (1 / 720.f))))));
  // In two steps, since the result may be subnormal.
  const uint32_t half = whole >> 1, rest = whole - half;
  return series * float_of((half + 127) << 23) * float_of((rest + 127) << 23);
}

float hyperbolic_tangent(float x) {
  const float near_zero = x * (1 - x * x * (1 / 3.f - x * x * (2 / 15.f)));
  return std::fabs(x) < 0.1f ? near_zero : 1 - 2 / (power_of_two(x * 2.88539008178f) + 1);
}

// A NaN loses to a number, and -0 is below +0.
struct Larger {
  template <typename T>
  T operator()(T a, T b) const {
    return (a == 0) & (b == 0) ? a + b : (a > b) | (b != b) ? a : b;
  }
};

struct Smaller {
  template <typename T>
  T operator()(T a, T b) const {
    return -Larger()(-a, -b);
  }
};

template <typename Choose>
struct KeepingNan {
  float operator()(float a, float b) const { return (a != a) | (b != b) ? NAN : Choose()(a, b); }
};

// Triton clamps to a symmetric range with this.
template <typename Choose>
struct BySize {
  float operator()(float a, float b) const {
    const uint32_t sign = (word_of(a) ^ word_of(b)) & 0x80000000;
    return float_of(word_of(std::fabs(Choose()(std::fabs(a), std::fabs(b)))) | sign);
  }
};

template <typename F, typename Choose>
bool decode_choice(Decoder& d, Choose) {
  if (d.take("xorsign")) return d.require({"abs"}), lanewise<F, F, F>(d, BySize<Choose>());
  if (d.operands_left() == 3) return lanewise<F, F, F>(d, Choose());
  return lanewise<F, F, F, F>(
      d, [](float a, float b, float c) { return Choose()(Choose()(a, b), c); });
}

// A product, a quotient or a * b + c is flushed before it can round up to the least normal number.
template <typename F, typename Function>
struct Underflowing {
  auto operator()(auto a, auto b, auto... c) const {
    const auto result = Function{}(a, b, c...);
    if constexpr (std::is_same_v<F, FlushedF32>) {
      const bool is_tiny = std::fabs(Function{}(2 * a, b, 2 * c...)) < 2 * FLT_MIN;
      return is_tiny ? float_of(word_of(result) & kSign) : result;
    } else {
      return result;
    }
  }
};

// Makes instructions for one value in a lane.
template <typename F>
struct Singly {
  static bool unary(Decoder& d, auto function) { return lanewise<F, F>(d, function); }
  static bool binary(Decoder& d, auto function) { return lanewise<F, F, F>(d, function); }
  static bool scaling(Decoder& d, auto function) {
    return binary(d, Underflowing<F, decltype(function)>());
  }
  static bool fused(Decoder& d, auto function) {
    return lanewise<F, F, F, F>(d, Underflowing<F, decltype(function)>());
  }
  static bool fused(Decoder& d) {
    return fused(d, [](auto a, auto b, auto c) { return std::fma(a, b, c); });
  }
};

// And for both halves of a lane, which also serves where only the low half counts.
template <typename Half>
struct InPairs {
  template <typename Function>
  struct Twice {
    uint32_t operator()(auto... words) const {
      return Half::encode(Function{}(Half::decode(words)...)) |
             Half::encode(Function{}(Half::decode(words >> 16)...)) << 16;
    }
  };

  template <typename Function>
  static bool unary(Decoder& d, Function) {
    return Singly<U32>::unary(d, Twice<Function>());
  }
  template <typename Function>
  static bool binary(Decoder& d, Function) {
    return Singly<U32>::binary(d, Twice<Function>());
  }
  static bool scaling(Decoder& d, auto function) { return binary(d, function); }

  // A float holds the product of two halves, and `lost` the rest of the sum.
  struct Fused {
    float operator()(float a, float b, float c) const {
      const float product = a * b, sum = std::fma(a, b, c), of_c = sum - product;
      const float lost = (product - (sum - of_c)) + (c - of_c);
      return std::fabs(product) < INFINITY ? rounded_to_odd(sum, lost < 0, lost > 0) : sum;
    }
  };
  static bool fused(Decoder& d) { return lanewise<U32, U32, U32, U32>(d, Twice<Fused>()); }
};

// And for the two floats of a 64-bit register, which are a plane each.
template <typename F>
struct InPlanes {
  template <typename Function, typename... Sources>
  static void run(Warp& warp, const Instruction& instruction, Mask lanes) {
    run_lanewise<Function, F, Sources...>(warp, instruction, lanes);
    uint32_t planes[1 + sizeof...(Sources)];
    for (size_t i = 0; i < std::size(planes); ++i) planes[i] = instruction.operands[i] + 1;
    run_lanewise<Function, F, Sources...>(warp, {.operands = planes}, lanes);
  }

  template <typename... Sources, typename Function>
  static bool make(Decoder& d, Function) {
    d.write(d.take_operand(), 64);
    for (size_t i = 0; i < sizeof...(Sources); ++i) d.read(d.take_operand(), 64);
    return d.emit(run<Function, Sources...>);
  }

  static bool decode(Decoder& d) {
    if (d.is("add")) return make<F, F>(d, std::plus<>());
    if (d.is("sub")) return make<F, F>(d, std::minus<>());
    if (d.is("mul")) return make<F, F>(d, std::multiplies<>());
    return d.is("fma") &&
           make<F, F, F>(d, [](float a, float b, float c) { return std::fma(a, b, c); });
  }
};

// Its last source is a float, and the others are narrow.
template <typename Narrow>
bool decode_mixed(Decoder& d) {
  if (d.is("add")) return lanewise<F32, Narrow, F32>(d, std::plus<>());
  if (d.is("sub")) return lanewise<F32, Narrow, F32>(d, std::minus<>());
  return d.is("fma") && lanewise<F32, Narrow, Narrow, F32>(
                            d, [](float a, float b, float c) { return std::fma(a, b, c); });
}

// Rounds a * b + c towards zero, down or up. A double holds the product, and `lost` the rest.
template <int kDirection>
float directed(float a, float b, float c) {
  const double product = double{a} * b, sum = product + c, of_c = sum - product;
  const double lost = (product - (sum - of_c)) + (c - of_c);
  if (kDirection == 1 && sum == 0) return std::signbit(product) || std::signbit(c) ? -0.f : 0.f;
  const float nearest = sum;
  const double excess = (nearest - sum) - lost;
  const bool goes_down = kDirection == 0 ? sum > 0 : kDirection == 1;
  const bool is_beyond = goes_down ? excess > 0 : excess < 0;
  return is_beyond ? std::nextafter(nearest, goes_down ? -INFINITY : INFINITY) : nearest;
}

template <typename F, int kDirection>
bool decode_directed(Decoder& d) {
  using Make = Singly<F>;
  constexpr auto round = directed<kDirection>;
  if (d.is("add")) return Make::binary(d, [](float a, float b) { return round(a, 1, b); });
  if (d.is("sub")) return Make::binary(d, [](float a, float b) { return round(a, 1, -b); });
  constexpr float kNothing = kDirection == 1 ? 0.f : -0.f;  // Adding it keeps the sign of a zero.
  if (d.is("mul")) return Make::scaling(d, [](float a, float b) { return round(a, b, kNothing); });
  return d.is("fma") && Make::fused(d, [](float a, float b, float c) { return round(a, b, c); });
}

template <typename Make>
bool decode_arithmetic(Decoder& d) {
  if (d.is("add")) return Make::binary(d, std::plus<>());
  if (d.is("sub")) return Make::binary(d, std::minus<>());
  if (d.is("mul")) return Make::scaling(d, std::multiplies<>());
  if (d.is("max")) return Make::binary(d, Larger());
  if (d.is("min")) return Make::binary(d, Smaller());
  if (d.is("neg")) return Make::unary(d, std::negate<>());
  if (d.is("abs")) return Make::unary(d, [](auto a) { return std::fabs(a); });
  return d.is("fma") && Make::fused(d);
}

template <typename Make>
bool decode_halves(Decoder& d) {
  const auto choose = [&]<typename Choose>(Choose) {
    if (!d.take("xorsign")) return Make::binary(d, Choose());
    return d.require({"abs"}), Make::binary(d, BySize<Choose>());
  };
  if (d.is("max")) return d.take("NaN") ? choose(KeepingNan<Larger>()) : choose(Larger());
  if (d.is("min")) return d.take("NaN") ? choose(KeepingNan<Smaller>()) : choose(Smaller());
  if (!d.take("approx")) return decode_arithmetic<Make>(d);
  if (d.is("ex2")) return Make::unary(d, [](float a) { return power_of_two(a); });
  return d.is("tanh") && Make::unary(d, [](float a) { return hyperbolic_tangent(a); });
}

template <typename F>
bool decode_approximation(Decoder& d) {
  using Make = Singly<F>;
  if (d.is("ex2")) return Make::unary(d, [](float a) { return power_of_two(a); });
  if (d.is("lg2")) return Make::unary(d, [](float a) { return std::log2(a); });
  if (d.is("tanh")) return Make::unary(d, [](float a) { return hyperbolic_tangent(a); });
  if (d.is("sin")) return Make::unary(d, [](float a) { return std::sin(a); });
  if (d.is("cos")) return Make::unary(d, [](float a) { return std::cos(a); });
  if (d.is("rsqrt")) return Make::unary(d, [](float a) { return 1 / std::sqrt(a); });
  // The reciprocal of a divisor above 2^126 is lost.
  return d.is("div") && Make::scaling(d, [](float a, float b) {
           return std::fabs(b) < FLT_MIN ? a / b : a * FlushedF32::decode(word_of(1 / b));
         });
}

// An approximation with `.ftz` has only the high word of a double, and no subnormal numbers.
struct CoarseF64 : F64 {
  static Bits coarse(Bits bits) { return bits & (bits >> 52 & 0x7ff ? ~0ull << 32 : 1ull << 63); }
  static Value decode(Bits bits) { return F64::decode(coarse(bits)); }
  static Bits encode(Value value) { return coarse(F64::encode(value)); }
};

template <typename F>
bool decode_wide_approximation(Decoder& d) {
  if (d.is("rcp")) return Singly<F>::unary(d, [](double a) { return 1 / a; });
  return d.is("rsqrt") && Singly<F>::unary(d, [](double a) { return 1 / std::sqrt(a); });
}

template <typename F>
bool decode_scalar(Decoder& d) {
  using Make = Singly<F>;
  if constexpr (kWidth<F> == 32) {
    if (d.take("approx") && decode_approximation<F>(d)) return true;
    if (d.take("rz")) return decode_directed<F, 0>(d);
    if (d.take("rm")) return decode_directed<F, 1>(d);
    if (d.take("rp")) return decode_directed<F, 2>(d);
    const auto choose = [&]<typename Choose>(Choose) {
      return d.take("NaN") ? decode_choice<F>(d, KeepingNan<Choose>())
                           : decode_choice<F>(d, Choose());
    };
    if (d.is("max")) return choose(Larger());
    if (d.is("min")) return choose(Smaller());
  }
  if (kWidth<F> == 64 && d.take("approx")) {
    return d.take("ftz") ? decode_wide_approximation<CoarseF64>(d)
                         : decode_wide_approximation<F64>(d);
  }
  if (d.is("div")) return d.ignore({"full"}), Make::scaling(d, std::divides<>());
  if (d.is("testp") && d.take("notanumber"))
    return lanewise<U32, F>(d, [](auto a) { return a != a; });
  if (d.is("rcp")) return Make::unary(d, [](auto a) { return 1 / a; });
  if (d.is("sqrt")) return Make::unary(d, [](auto a) { return std::sqrt(a); });
  if (d.is("copysign")) return Make::binary(d, [](auto a, auto b) { return std::copysign(b, a); });
  return decode_arithmetic<Make>(d);
}

}  // namespace

bool decode_floating(Decoder& d) {
  // These have types of their own kind, and a group of their own.
  for (Text other : {"cp", "cvt", "ld", "mma", "set", "setp", "st", "wgmma"}) {
    if (d.is(other)) return false;
  }
  const Text type = d.next_type();
  const auto halves = [&]<typename Half>(Half) { return decode_halves<InPairs<Half>>(d); };
  bool is_known;
  if (type == "f32" && d.types_left() == 2) {
    d.take_type();
    is_known =
        with_format<F16, BF16>(d.next_type(), [&]<typename N>(N) { return decode_mixed<N>(d); });
  } else if (type == "f32x2") {
    is_known = d.take("ftz") ? InPlanes<FlushedF32>::decode(d) : InPlanes<F32>::decode(d);
  } else if (type == "f32") {
    is_known = d.take("ftz") ? decode_scalar<FlushedF32>(d) : decode_scalar<F32>(d);
  } else if (type == "f64") {
    is_known = decode_scalar<F64>(d);
  } else {
    is_known = with_format<F16, BF16>(type.ends_with("x2") ? half_of(type) : type, halves);
  }
  if (is_known) d.take_type(), d.ignore({"rn"});
  return is_known;
}

}  // namespace ptx
