// setp and set. A float's comparisons that end in `u` also hold for NaN.
#include <functional>

#include "lanewise.h"

namespace ptx {
namespace {

// `by` makes the instruction of a relation.
template <typename T>
bool decode_relation(Decoder& d, auto by) {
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

// Each half becomes `kTrue` where the relation holds.
template <typename Half, uint32_t kTrue>
bool decode_pair_of_answers(Decoder& d) {
  return decode_relation<float>(d, [&]<typename Relation>(Relation) {
    return lanewise<U32, U32, U32>(d, [](uint32_t a, uint32_t b) {
      return Relation()(Half::decode(a), Half::decode(b)) * kTrue |
             Relation()(Half::decode(a >> 16), Half::decode(b >> 16)) * kTrue << 16;
    });
  });
}

// The operands are a predicate for each half, and the two sources.
template <typename Half, typename Relation>
void relate_halves(Warp& warp, const Instruction& instruction, Mask lanes) {
  const Plane &a = warp.operand(instruction, 2), &b = warp.operand(instruction, 3);
  Plane answers[2];
  for (int half = 0; half < 2; ++half) {
    for (int lane = 0; lane < kLanes; ++lane) {
      answers[half].lane[lane] = Relation()(Half::decode(a.lane[lane] >> 16 * half),
                                            Half::decode(b.lane[lane] >> 16 * half));
    }
  }
  for (int half = 0; half < 2; ++half)
    assign(warp.operand(instruction, half), answers[half], lanes);
}

template <typename Half>
bool decode_pair_of_predicates(Decoder& d) {
  const auto results = split(d.take_operand(), "|");
  if (results.size() != 2) return false;
  for (Text each : results) d.write(each, 1);
  for (int i = 0; i < 2; ++i) d.read(d.take_operand());
  return decode_relation<float>(
      d, [&]<typename Relation>(Relation) { return d.emit(relate_halves<Half, Relation>); });
}

bool decode_set(Decoder& d) {
  const Text result = d.take_type(), type = d.take_type();
  if (type == "f16x2" && result == type) return decode_pair_of_answers<F16, 0x3c00>(d);
  if (type == "bf16x2" && result == type) return decode_pair_of_answers<BF16, 0x3f80>(d);
  return result == "u32" && with_format<F16, BF16>(half_of(type), [&]<typename Half>(Half) {
           return decode_pair_of_answers<Half, 0xffff>(d);
         });
}

}  // namespace

bool decode_comparison(Decoder& d) {
  if (d.is("set")) return decode_set(d);
  if (!d.is("setp")) return false;
  const Text type = d.take_type();
  const auto pairs = [&]<typename Half>(Half) { return decode_pair_of_predicates<Half>(d); };
  if (with_format<F16, BF16>(half_of(type), pairs)) return true;
  const auto relate = [&]<typename F>(F) {
    const auto by = [&](auto relation) { return lanewise<Predicate, F, F>(d, relation); };
    return decode_relation<typename F::Value>(d, by);
  };
  if (type == "f32" && d.take("ftz")) return relate(FlushedF32());
  return with_integer_format(type, relate) || with_format<F16, BF16, F32, F64>(type, relate);
}

}  // namespace ptx
