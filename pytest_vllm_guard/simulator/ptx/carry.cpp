// Sums of several words. The operands are the result, three sources and the carry.
#include "lanewise.h"

namespace ptx {
namespace {

enum Form { kSum, kDifference, kLowProduct, kHighProduct };

constexpr uint32_t kTakesCarry = 4, kGivesCarry = 8;  // In the detail, beside the form.

template <typename I>
void with_carry(Warp& warp, const Instruction& instruction, Mask lanes) {
  using Bits = typename I::Bits;
  using Wide = unsigned __int128;
  const uint32_t form = instruction.detail % kTakesCarry;
  Plane *const result = &warp.operand(instruction, 0), &carries = warp.operand(instruction, 4);
  for (int lane : Lanes{lanes}) {
    const auto source = [&](int i) { return value_in<I>(&warp.operand(instruction, i), lane); };
    const Wide product = Wide(source(1)) * Wide(source(2));
    const Wide first = Bits(product >> (form == kHighProduct ? kWidth<I> : 0));
    const Wide carry = instruction.detail & kTakesCarry ? carries.lane[lane] & 1 : 0;
    const Wide second = Bits(source(3)) + carry;
    const Wide total = form == kDifference ? first - second : first + second;
    result[0].lane[lane] = total;
    if constexpr (kWidth<I> == 64) result[1].lane[lane] = total >> 32;
    if (instruction.detail & kGivesCarry) carries.lane[lane] = total >> kWidth<I> & 1;
  }
}

}  // namespace

bool decode_carry(Decoder& d) {
  const bool takes = d.is("addc") || d.is("subc") || d.is("madc"), gives = d.take("cc");
  if (!takes && !gives) return false;
  Form form = d.is("sub") || d.is("subc") ? kDifference : kSum;
  if (d.is("mad") || d.is("madc")) {
    form = d.take("hi") ? kHighProduct : (d.require({"lo"}), kLowProduct);
  }
  return with_format<U32, S32, U64, S64>(d.take_type(), [&]<typename I>(I) {
    d.write(d.take_operand(), kWidth<I>);
    d.read(d.take_operand(), kWidth<I>);
    d.read(form < kLowProduct ? "1" : d.take_operand(), kWidth<I>);
    d.read(d.take_operand(), kWidth<I>);
    d.read_special(kCarry);
    return d.emit(with_carry<I>, form | takes * kTakesCarry | gives * kGivesCarry);
  });
}

}  // namespace ptx
