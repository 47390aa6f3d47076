// What the stand-in runtime needs to know of the PTX executor.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ptx {

// One allocation: where kernels see it, and where its bytes are. One with no bytes is withheld, and
// a kernel that touches it ends with this as its fault.
constexpr char kWithheld[] = "memory that is withheld";

struct Region {
  uint64_t address, size;
  char* bytes;
};

struct Job {
  const char* module;  // PTX text, which must stay where it is.
  const char* kernel;
  unsigned grid[3], block[3];
  size_t shared_bytes;
  void** arguments;
  const Region* regions;  // Sorted by address.
  size_t region_count;
  unsigned threads;     // Of the host.
  uint64_t most_steps;  // Instructions that one block's warps may take together.
  bool is_cooperative;  // All of its blocks are on the GPU at once.
  double* steps_left;   // Of a budget for several launches, or null.
  unsigned cluster[3];  // In blocks.
  uint64_t seed;        // Of the order of blocks and warps. With 0, each goes by its number.
  uint64_t watched;     // About so many clusters are watched for races.
};

// With this seed, the warps take turns after each instruction. Most races then do no harm.
constexpr uint64_t kInStep = ~uint64_t{0};

// Device memory that holds this word, which is NaN in every format, counts as never written.
constexpr uint32_t kUnwritten = 0xffff7fff;

// With the last three, what the kernel does depends on chance.
enum class Ending {
  kFinished,
  kFault,
  kUnknown,
  kOverBudget,
  kRace,
  kUnwrittenShared,
  kUnwrittenGlobal,
};

// Unless the kernel finished, `why` is set to a line that lasts until the thread's next call.
using Execute = Ending (*)(const Job* job, const char** why);

// What the stand-in keeps in the 128 opaque bytes of a CUtensorMap.
struct TensorMap {
  static constexpr uint32_t kMagic = 0x544d4150;
  // In the order of cuda.h. TMA would round or flush the floats that follow bf16. In shared memory,
  // 16 padded elements lie at the start of each 16 bytes.
  enum class Type : uint8_t {
    kU8,
    kU16,
    kU32,
    kS32,
    kU64,
    kS64,
    kF16,
    kF32,
    kF64,
    kBf16,
    kOther,
    kU4 = 13,
    kPaddedU4,
    kPaddedU6
  };

  uint32_t magic;
  uint32_t rank;
  uint64_t unused;  // CUTLASS clears a bit here, to work around a fault of some drivers.
  uint64_t address;
  uint64_t sizes[5];
  uint64_t strides[5];  // In bytes. The first is the size of an element, rounded up.
  uint16_t box[5];
  uint16_t swizzle_bytes;
  Type type;

  void set_type(Type given) {
    constexpr uint8_t kBytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4, 1, 1, 1};
    type = given, strides[0] = kBytes[static_cast<int>(given)];
  }
  int64_t bits() const {
    return type == Type::kPaddedU6 ? 6 : type >= Type::kU4 ? 4 : 8 * strides[0];
  }
  int64_t shared_bits() const { return type == Type::kU4 ? 4 : 8 * strides[0]; }
};

}  // namespace ptx
