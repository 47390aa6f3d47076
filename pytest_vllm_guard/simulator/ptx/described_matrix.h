// A matrix in shared memory, as a descriptor of tcgen05 gives it.
#pragma once

#include "errors.h"
#include "memory.h"

namespace ptx {

class DescribedMatrix {
 public:
  static constexpr uint32_t kChunk = 16;

  DescribedMatrix(Memory& memory, uint64_t descriptor) : memory_(memory) {
    const auto field = [&](int start) { return (descriptor >> start & 0x3fff) << 4; };
    start_ = field(0), leading_ = field(16), stride_ = field(32);
    constexpr uint32_t kRowBytes[] = {kChunk, 128, 128, 0, 64, 0, 32, 0};
    row_bytes_ = kRowBytes[descriptor >> 61];
    has_wide_atoms_ = descriptor >> 61 == 1;
    if (!row_bytes_) throw Fault("a matrix descriptor names no swizzle");
    if (descriptor >> 49 & 7) throw Unknown("`tcgen05` on a matrix with a base offset");
    if (descriptor >> 52 & 1) throw Unknown("`tcgen05` on a matrix with an absolute address");
  }

  // The chunk of this number in a row, where rows run along the depth.
  const char* along_depth(uint32_t row, uint32_t chunk) const {
    if (has_wide_atoms_) throw Unknown("`tcgen05` on rows with a swizzle of 32-byte atoms");
    return at(row / 8 * stride_ + row % 8 * row_bytes_ +
              chunk * (row_bytes_ == kChunk ? leading_ : kChunk));
  }

  // The chunk of this number at one depth, in a transposed matrix.
  const char* across_depth(uint32_t depth, uint32_t chunk) const {
    if (row_bytes_ == kChunk)
      return at(chunk * stride_ + depth / 8 * leading_ + depth % 8 * kChunk);
    const uint32_t across = chunk * kChunk, height = has_wide_atoms_ ? 4 : 8;
    return at(across / row_bytes_ * leading_ + across % row_bytes_ + depth / height * stride_ +
              depth % height * row_bytes_);
  }

 private:
  const char* at(uint32_t offset) const {
    const uint32_t plain = start_ + offset;
    return memory_.shared(
        has_wide_atoms_ ? plain ^ (plain >> 7 & 3) << 5 : swizzle(plain, row_bytes_), kChunk);
  }

  Memory& memory_;
  uint32_t start_, leading_, stride_, row_bytes_;
  bool has_wide_atoms_;
};

}  // namespace ptx
