// setp. A float's comparisons that end in `u` also hold for NaN.
#include <functional>

#include "lanewise.h"

namespace ptx {
namespace {

template <typename F>
bool decode_relation(Decoder& d) {
  using T = typename F::Value;
  const auto by = [&](auto relation) { return lanewise<Predicate, F, F>(d, relation); };
  if (d.take("eq")) return by(std::equal_to<>());
  if (d.take("lt")) return by(std::less<>());
  if (d.take("le")) return by(std::less_equal<>());
  if (d.take("gt")) return by(std::greater<>());
  if (d.take("ge")) return by(std::greater_equal<>());
  if constexpr (std::is_integral_v<T>) {
    return d.take("ne") && by(std::not_equal_to<>());
  } else {
    if (d.take("ne")) return by([](T a, T b) { return (a < b) | (a > b); });
    if (d.take("neu")) return by(std::not_equal_to<>());
    if (d.take("equ")) return by([](T a, T b) { return !((a < b) | (a > b)); });
    if (d.take("ltu")) return by([](T a, T b) { return !(a >= b); });
    if (d.take("leu")) return by([](T a, T b) { return !(a > b); });
    if (d.take("gtu")) return by([](T a, T b) { return !(a <= b); });
    if (d.take("geu")) return by([](T a, T b) { return !(a < b); });
    if (d.take("num")) return by([](T a, T b) { return (a == a) & (b == b); });
    return d.take("nan") && by([](T a, T b) { return (a != a) | (b != b); });
  }
}

}  // namespace

bool decode_comparison(Decoder& d) {
  if (!d.is("setp")) return false;
  const Text type = d.take_type();
  const auto relate = [&]<typename F>(F) { return decode_relation<F>(d); };
  if (type == "f32" && d.take("ftz")) return relate(FlushedF32());
  return with_integer_format(type, relate) || with_format<F16, BF16, F32, F64>(type, relate);
}

}  // namespace ptx
