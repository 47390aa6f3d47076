// The product that mma and wgmma compute. A LeftFactor is its 16 rows on the left, which are
// `kDepth` fragments wide and come as in mma's operand: upper, lower, then the same further right.
// The right factor has a row for each of the 8 columns. Sums and results may be the same planes.
#pragma once

#include "fragments.h"
#include "warp.h"

namespace ptx {

#ifdef __AVX512F__

// A vector is four rows, and the sums stay in their lanes. In each of four turns, a lane multiplies
// the word that lies so many places further along its row.
template <typename Element, int kDepth>
class LeftFactor {
 public:
  explicit LeftFactor(const Plane* const* fragments) {
    for (int i = 0; i < 2 * kDepth; ++i) values_[i / 2][i % 2].fill(*fragments[i]);
  }

  void multiply_add(const Plane* const* right, const Plane* const* sums,
                    Plane* const* results) const {
    Rows totals[4][2];
    for (int i = 0; i < 8; ++i) totals[i / 2][i % 2] = rows_of(sums[i / 2]->lane, i % 2);
#pragma GCC unroll 2
    for (int depth = 0; depth < kDepth; ++depth) {
      Widened<Element> columns;
      columns.fill(*right[depth]);
#pragma GCC unroll 16
      for (int step = 0; step < 4 * Widened<Element>::kInWord; ++step) {
        const int part = step / 4, turn = step % 4;
        constexpr Places kPlace = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
        const Places word = (kPlace + turn) & 3, in_even_column = 8 * (kPlace & 3) + word;
        const Rows first = rows_of(columns.parts[part], 0), last = rows_of(columns.parts[part], 1);
        const Rows even = _mm512_permutex2var_ps(first, __m512i(in_even_column), last);
        const Rows odd = _mm512_permutex2var_ps(first, __m512i(in_even_column + 4), last);
#pragma GCC unroll 4
        for (int quarter = 0; quarter < 4; ++quarter) {
          const int half = quarter / 2, which = quarter % 2;
          Rows left = rows_of(values_[depth][half].parts[part], which);
          if (turn) left = _mm512_maskz_permutevar_ps(0xffff, left, __m512i(word));
          totals[2 * half][which] += left * even;
          totals[2 * half + 1][which] += left * odd;
        }
      }
    }
    for (int i = 0; i < 8; ++i)
      reinterpret_cast<Rows*>(results[i / 2])[i % 2] = totals[i / 2][i % 2];
  }

 private:
  using Rows = float __attribute__((vector_size(64)));
  using Places = int __attribute__((vector_size(64)));

  static Rows rows_of(const void* plane, int which) {
    return static_cast<const Rows*>(plane)[which];
  }

  Widened<Element> values_[kDepth][2];
};

#else

// A vector is one word of all 8 rows, and is multiplied by one number at a time.
template <typename Element, int kDepth>
class LeftFactor {
 public:
  explicit LeftFactor(const Plane* const* fragments) {
    for (int i = 0; i < 2 * kDepth; ++i) {
      Plane by_lane;
      regroup(reinterpret_cast<const Words*>(fragments[i]), reinterpret_cast<Words*>(&by_lane));
      values_[i / 2][i % 2].fill(by_lane);
    }
  }

  void multiply_add(const Plane* const* right, const Plane* const* sums,
                    Plane* const* results) const {
    Widened<Element> columns[kDepth];
    for (int depth = 0; depth < kDepth; ++depth) columns[depth].fill(*right[depth]);
    Floats totals[4][4];
    for (int parity = 0; parity < 2; ++parity) {
      Floats upper[4], lower[4];
      regroup(reinterpret_cast<const Floats*>(sums[parity]), upper);
      regroup(reinterpret_cast<const Floats*>(sums[2 + parity]), lower);
      for (int depth = 0; depth < kDepth; ++depth) {
        for (int part = 0; part < Widened<Element>::kInWord; ++part) {
          const auto* top = reinterpret_cast<const Floats*>(values_[depth][0].parts[part]);
          const auto* bottom = reinterpret_cast<const Floats*>(values_[depth][1].parts[part]);
#pragma GCC unroll 4
          for (int word = 0; word < 4; ++word) {
#pragma GCC unroll 4
            for (int pair = 0; pair < 4; ++pair) {
              const float factor = columns[depth].parts[part][4 * (2 * pair + parity) + word];
              upper[pair] += top[word] * factor;
              lower[pair] += bottom[word] * factor;
            }
          }
        }
      }
      regroup(upper, totals[parity]);
      regroup(lower, totals[2 + parity]);
    }
    for (int i = 0; i < 4; ++i) std::copy_n(totals[i], 4, reinterpret_cast<Floats*>(results[i]));
  }

 private:
  Widened<Element> values_[kDepth][2];
};

#endif

template <typename Element>
constexpr bool kIsWhole = false;
template <int kBits, bool kIsSigned>
constexpr bool kIsWhole<SmallInteger<kBits, kIsSigned>> = true;

template <typename Element, int kDepth>
void multiply_add(const LeftFactor<Element, kDepth>& left, const Plane* const* right,
                  const Plane* const* sums, Plane* const* results, bool saturates) {
  if constexpr (kIsWhole<Element>) {
    Plane products[4] = {};
    Plane* const parts[] = {products, products + 1, products + 2, products + 3};
    left.multiply_add(right, parts, parts);
    for (int i = 0; i < 4; ++i) {
      for (int lane = 0; lane < kLanes; ++lane) {
        uint32_t& product = products[i].lane[lane];
        product = add_whole(sums[i]->lane[lane], float_of(product), saturates);
      }
    }
    for (int i = 0; i < 4; ++i) *results[i] = products[i];
  } else {
    left.multiply_add(right, sums, results);
  }
}

template <typename Visit>
bool with_factor_format(Text type, Text sums, Visit visit) {
  if (sums == "f32") return with_format<F16, BF16, E4M3, E5M2, TF32>(type, visit);
  return sums == "s32" && with_format<SmallInteger<8, true>, SmallInteger<8, false>>(type, visit);
}

}  // namespace ptx
