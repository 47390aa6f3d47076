// Floating-point arithmetic, rounded to the nearest. Approximations are closer than a GPU's.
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

// Makes instructions for one value in a lane.
template <typename F>
struct Singly {
  static bool unary(Decoder& d, auto function) { return lanewise<F, F>(d, function); }
  static bool binary(Decoder& d, auto function) { return lanewise<F, F, F>(d, function); }
  static bool ternary(Decoder& d, auto function) { return lanewise<F, F, F, F>(d, function); }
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
  template <typename Function>
  static bool ternary(Decoder& d, Function) {
    return Singly<U32>::ternary(d, Twice<Function>());
  }
};

template <typename Make>
bool decode_arithmetic(Decoder& d) {
  if (d.is("add")) return Make::binary(d, std::plus<>());
  if (d.is("sub")) return Make::binary(d, std::minus<>());
  if (d.is("mul")) return Make::binary(d, std::multiplies<>());
  if (d.is("max")) return Make::binary(d, Larger());
  if (d.is("min")) return Make::binary(d, Smaller());
  if (d.is("neg")) return Make::unary(d, std::negate<>());
  if (d.is("abs")) return Make::unary(d, [](auto a) { return std::fabs(a); });
  return d.is("fma") && Make::ternary(d, [](auto a, auto b, auto c) { return std::fma(a, b, c); });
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
  return d.is("div") &&
         Make::binary(d, [](float a, float b) { return a * FlushedF32::decode(word_of(1 / b)); });
}

template <typename F>
bool decode_scalar(Decoder& d) {
  using Make = Singly<F>;
  if constexpr (kWidth<F> == 32) {
    if (d.take("approx") && decode_approximation<F>(d)) return true;
  }
  if (d.is("div")) return d.ignore({"full"}), Make::binary(d, std::divides<>());
  if (d.is("rcp")) return Make::unary(d, [](auto a) { return 1 / a; });
  if (d.is("sqrt")) return Make::unary(d, [](auto a) { return std::sqrt(a); });
  if (d.is("copysign")) return Make::binary(d, [](auto a, auto b) { return std::copysign(b, a); });
  return decode_arithmetic<Make>(d);
}

}  // namespace

bool decode_floating(Decoder& d) {
  // These have types of their own kind, and a group of their own.
  for (Text other : {"cvt", "ld", "mma", "set", "setp", "st", "wgmma"}) {
    if (d.is(other)) return false;
  }
  const Text type = d.next_type();
  const auto halves = [&]<typename Half>(Half) { return decode_arithmetic<InPairs<Half>>(d); };
  bool is_known;
  if (type == "f32") {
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
