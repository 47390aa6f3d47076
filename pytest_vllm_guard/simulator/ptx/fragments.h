// Matrices as tensor cores hold them. A fragment is one plane: 8 rows of 16 bytes, with four lanes
// to a row. A 16 x 8 matrix of floats is four planes: the even and the odd columns of its upper
// half, then those of its lower half.
#pragma once

#include "formats.h"

namespace ptx {

constexpr int kFragmentRows = 8;
constexpr int kRowBytes = 16;

using Words = uint32_t __attribute__((vector_size(32)));
using Floats = float __attribute__((vector_size(32)));

#ifdef __clang__
#define PTX_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define PTX_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Words{__VA_ARGS__})
#endif

// Swaps between a vector for each pair of rows, and one for each of a row's four lanes. The latter
// have the rows in the order 0, 2, 4, 6, 1, 3, 5, 7.
template <typename Vector>
void regroup(const Vector* from, Vector* to) {
  const Vector a = PTX_SHUFFLE(from[0], from[1], 0, 8, 1, 9, 4, 12, 5, 13);
  const Vector b = PTX_SHUFFLE(from[0], from[1], 2, 10, 3, 11, 6, 14, 7, 15);
  const Vector c = PTX_SHUFFLE(from[2], from[3], 0, 8, 1, 9, 4, 12, 5, 13);
  const Vector d = PTX_SHUFFLE(from[2], from[3], 2, 10, 3, 11, 6, 14, 7, 15);
  to[0] = PTX_SHUFFLE(a, c, 0, 1, 8, 9, 4, 5, 12, 13);
  to[1] = PTX_SHUFFLE(a, c, 2, 3, 10, 11, 6, 7, 14, 15);
  to[2] = PTX_SHUFFLE(b, d, 0, 1, 8, 9, 4, 5, 12, 13);
  to[3] = PTX_SHUFFLE(b, d, 2, 3, 10, 11, 6, 7, 14, 15);
}

// `row_at` gives each row's bytes.
template <typename RowAt>
Plane gather_fragment(RowAt row_at) {
  Plane fragment;
  for (int row = 0; row < kFragmentRows; ++row) {
    std::memcpy(&fragment.lane[4 * row], row_at(row), kRowBytes);
  }
  return fragment;
}

// Of 8 x 8 elements of 16 bits.
inline Plane transposed(const Plane& fragment) {
  Words by_lane[4], even[4], odd[4];
  regroup(reinterpret_cast<const Words*>(&fragment), by_lane);
  Plane result;
  for (int i = 0; i < 4; ++i) {
    const Words swapped = PTX_SHUFFLE(by_lane[i], by_lane[i], 4, 5, 6, 7, 0, 1, 2, 3);
    even[i] = (by_lane[i] & 0xffff) | swapped << 16;
    odd[i] = swapped >> 16 | (by_lane[i] & 0xffff0000);
    reinterpret_cast<Words*>(&result)[i] = PTX_SHUFFLE(even[i], odd[i], 0, 1, 2, 3, 12, 13, 14, 15);
  }
  return result;
}

// A fragment's elements as floats: the first of each lane, then the second, and so on.
template <typename Element>
struct alignas(kVectorBytes) Widened {
  static constexpr int kInWord = 32 / Element::kBits;
  float parts[kInWord][kLanes];

  void fill(const Plane& fragment) {
#pragma GCC unroll 4
    for (int part = 0; part < kInWord; ++part) {
      for (int lane = 0; lane < kLanes; ++lane) {
        parts[part][lane] = Element::decode(fragment.lane[lane] >> part * Element::kBits);
      }
    }
  }
};

}  // namespace ptx
