// What the lanes of a warp tell one another. The first operand names those that take part.
#include "warp.h"

#include <cmath>

#include "lanewise.h"

namespace ptx {
namespace {

enum Direction { kButterfly, kIndexed, kUp, kDown };

// `value|predicate`, where the second may be left out.
void write_both(Decoder& d, Text operand) {
  const auto results = split(operand, "|");
  if (results.size() > 2) d.reject("so many results");
  d.write(results.at(0));
  d.write(results.size() == 2 ? results[1] : "_", 1);
}

template <Direction kDirection>
void shuffle(Warp& warp, const Instruction& instruction, Mask lanes) {
  const Plane &values = warp.operand(instruction, 3), &choices = warp.operand(instruction, 4);
  const Plane& limits = warp.operand(instruction, 5);
  Plane sources, is_in_range, results;
  for (int lane = 0; lane < kLanes; ++lane) {
    const int choice = choices.lane[lane] & 31, segment = limits.lane[lane] >> 8 & 31;
    const int limit = (lane & segment) | (limits.lane[lane] & 31 & ~segment);
    const int source = kDirection == kButterfly ? lane ^ choice
                       : kDirection == kIndexed ? (lane & segment) | (choice & ~segment)
                       : kDirection == kUp      ? lane - choice
                                                : lane + choice;
    is_in_range.lane[lane] = kDirection == kUp ? source >= limit : source <= limit;
    sources.lane[lane] = is_in_range.lane[lane] ? source : lane;
  }
#ifdef __AVX512F__
  const __m512i low = _mm512_load_si512(values.lane), high = _mm512_load_si512(values.lane + 16);
  for (int first : {0, 16}) {
    const __m512i chosen = _mm512_load_si512(sources.lane + first);
    _mm512_store_si512(results.lane + first, _mm512_permutex2var_epi32(low, chosen, high));
  }
#else
  for (int lane = 0; lane < kLanes; ++lane) results.lane[lane] = values.lane[sources.lane[lane]];
#endif
  assign(warp.operand(instruction, 1), results, lanes);
  assign(warp.operand(instruction, 2), is_in_range, lanes);
}

bool decode_shuffle(Decoder& d) {
  constexpr Handler kHandlers[] = {shuffle<kButterfly>, shuffle<kIndexed>, shuffle<kUp>,
                                   shuffle<kDown>};
  const auto direction = d.take_one_of({"bfly", "idx", "up", "down"});
  if (!direction || d.take_type() != "b32") return false;
  const Text results = d.take_operand();
  const Text sources[] = {d.take_operand(), d.take_operand(), d.take_operand()};
  d.gather(d.take_operand());
  write_both(d, results);
  for (Text each : sources) d.read(each);
  return d.emit(kHandlers[*direction]);
}

enum Question { kAll, kAny, kBallot };

void vote(Warp& warp, const Instruction& instruction, Mask lanes) {
  const Mask ayes = lanes_where(warp.operand(instruction, 2));
  for (int lane : Lanes{lanes}) {
    const Mask voters = warp.operand(instruction, 0).lane[lane] & lanes;
    const uint32_t answers[] = {(ayes & voters) == voters, (ayes & voters) != 0, ayes & voters};
    warp.operand(instruction, 1).lane[lane] = answers[instruction.detail];
  }
}

bool decode_vote(Decoder& d) {
  const auto question = d.take_one_of({"all", "any", "ballot"});
  if (!question || d.take_type() != (*question == kBallot ? "b32" : "pred")) return false;
  const Text result = d.take_operand(), predicate = d.take_operand();
  d.gather(d.take_operand());
  d.write(result);
  d.read(predicate, 1);
  return d.emit(vote, *question);
}

void elect(Warp& warp, const Instruction& instruction, Mask lanes) {
  for (int lane : Lanes{lanes}) {
    const int leader = first_of((warp.operand(instruction, 0).lane[lane] & lanes) | 1u << lane);
    warp.operand(instruction, 1).lane[lane] = leader;
    warp.operand(instruction, 2).lane[lane] = lane == leader;
  }
}

// The operands are the members, the lanes that match, whether all do, and the value.
template <typename F, bool kNeedsAll>
void match(Warp& warp, const Instruction& instruction, Mask lanes) {
  const Plane* const values = &warp.operand(instruction, 3);
  Plane matches, is_unanimous;
  for (int lane : Lanes{lanes}) {
    const Mask members = warp.operand(instruction, 0).lane[lane] & lanes;
    Mask same = 0;
    for (int other : Lanes{members}) {
      same |= Mask{value_in<F>(values, other) == value_in<F>(values, lane)} << other;
    }
    is_unanimous.lane[lane] = same == members;
    matches.lane[lane] = kNeedsAll && same != members ? 0 : same;
  }
  assign(warp.operand(instruction, 1), matches, lanes);
  assign(warp.operand(instruction, 2), is_unanimous, lanes);
}

bool decode_match(Decoder& d) {
  const auto needs_all = d.take_one_of({"any", "all"});
  const Text results = d.take_operand(), value = d.take_operand();
  d.gather(d.take_operand());
  write_both(d, results);
  return needs_all && with_format<U32, U64>(d.take_type(), [&]<typename F>(F) {
           d.read(value, kWidth<F>);
           return d.emit(*needs_all ? match<F, true> : match<F, false>);
         });
}

void name_active_lanes(Warp& warp, const Instruction& instruction, Mask lanes) {
  assign(warp.operand(instruction, 0), filled_with(lanes), lanes);
}

enum Reduction { kMin, kMax, kAdd, kAnd, kOr, kXor };

constexpr uint32_t kKeepsNan = 8;  // In the detail, beside the reduction.

template <typename T>
T combine(uint32_t detail, T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    const uint32_t x = a, y = b;
    const T results[] = {std::min(a, b), std::max(a, b), T(x + y), a & b, a | b, a ^ b};
    return results[detail];
  } else {
    if (detail & kKeepsNan && std::isunordered(a, b)) return NAN;
    return detail & kMax ? std::fmax(a, b) : std::fmin(a, b);
  }
}

template <typename F>
void reduce(Warp& warp, const Instruction& instruction, Mask lanes) {
  const Plane values = warp.operand(instruction, 2), members = warp.operand(instruction, 0);
  for (Mask rest = lanes; rest;) {
    const int first = first_of(rest);
    const Mask others = members.lane[first] & rest & (rest - 1), group = others | 1u << first;
    auto total = F::decode(values.lane[first]);
    for (int lane : Lanes{others}) {
      total = combine(instruction.detail, total, F::decode(values.lane[lane]));
    }
    assign(warp.operand(instruction, 1), filled_with(F::encode(total)), group);
    rest &= ~group;
  }
}

bool decode_reduction(Decoder& d) {
  const auto reduction = d.take_one_of({"min", "max", "add", "and", "or", "xor"});
  if (!reduction) return false;
  const Text type = d.take_type(), result = d.take_operand(), value = d.take_operand();
  d.gather(d.take_operand());
  d.write(result);
  d.read(value);
  if (type == "f32" && *reduction <= kMax) {
    return d.emit(reduce<F32>, *reduction | (d.take("NaN") ? kKeepsNan : 0));
  }
  return with_format<U32, S32>(type, [&]<typename F>(F) { return d.emit(reduce<F>, *reduction); });
}

}  // namespace

bool decode_warp(Decoder& d) {
  if (d.is("activemask")) {
    d.write(d.take_operand());
    return d.take_type() == "b32" && d.emit(name_active_lanes);
  }
  if (!d.is("shfl") && !d.is("vote") && !d.is("elect") && !d.is("redux") && !d.is("match"))
    return false;
  d.require({"sync"});
  if (d.is("match")) return decode_match(d);
  if (d.is("shfl")) return decode_shuffle(d);
  if (d.is("redux")) return decode_reduction(d);
  if (d.is("vote")) return decode_vote(d);
  const Text results = d.take_operand();
  d.gather(d.take_operand());
  write_both(d, results);
  return d.emit(elect);
}

}  // namespace ptx
