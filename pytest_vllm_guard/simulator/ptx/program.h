// A kernel, decoded once and then run by any number of blocks.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "parser.h"

namespace ptx {

constexpr int kLanes = 32;

#ifdef __AVX512F__
constexpr int kVectorBytes = 64;
#else
constexpr int kVectorBytes = 32;
#endif

// A bit for each lane of a warp.
using Mask = uint32_t;
constexpr Mask kAllLanes = ~0u;

// 32 bits for each lane. A 64-bit register is two planes, the low halves first. What lies above a
// narrower value is unspecified.
struct alignas(kVectorBytes) Plane {
  uint32_t lane[kLanes];

  Plane() = default;
  Plane(const Plane& other) { *this = other; }

  // The compiler would copy in smaller pieces, and a whole vector is slow to read after those.
  Plane& operator=(const Plane& other) {
    using Vector = uint32_t __attribute__((vector_size(kVectorBytes)));
#pragma GCC unroll 8
    for (size_t i = 0; i < sizeof(Plane) / kVectorBytes; ++i) {
      reinterpret_cast<Vector*>(lane)[i] = reinterpret_cast<const Vector*>(other.lane)[i];
    }
    return *this;
  }
};

// The first planes of every warp. Those of three axes take three.
enum SpecialPlane : uint32_t {
  kThreadIndex = 0,
  kBlockSize = 3,
  kBlockIndex = 6,
  kGridSize = 9,
  kPlaceInCluster = 12,
  kClusterSize = 15,
  kClusterIndex = 18,
  kClusterGrid = 21,
  kRankInCluster = 24,
  kBlocksInCluster,
  kLaneIndex,
  kWarpgroupBarrier,
  kLowerLanes,
  kLanesUpToThis,
  kHigherLanes,
  kLanesFromThis,
  kThisLane,
  kWarpIndex,
  kCarry,
  kGridWorkspaceHigh,
  kGridWorkspaceLow,
  kSink,  // Two planes, for results that nobody reads.
  kSpecialPlanes = kSink + 2,
};

enum class Space : uint8_t { kGeneric, kGlobal, kShared, kLocal, kParameter };

// What the scheduler has to do about an instruction.
enum class Flow : uint8_t {
  kNext,
  kCollective,  // Runs once the lanes in its first operand have all come.
  kBranch,
  kExit,
  kBarrier,  // Its operands are the barrier, and the threads to wait for or 0 for all.
  kArrival,  // The same, but it does not wait for other warps.
  kPoll,     // Lets others run until its first operand, a predicate, comes out true.
  kWait,     // The same, but it never gives up.
  kUnknown,
};

// The detail of a barrier. One that counts has two more operands: its result, and a predicate.
enum Count : uint32_t { kNoCount, kHowMany, kWhetherAll, kWhetherAny };

struct Address {
  int32_t offset;
  Space space;
};

struct Warp;
struct Instruction;
using Handler = void (*)(Warp&, const Instruction&, Mask lanes);

struct Instruction {
  Handler run = nullptr;
  const uint32_t* operands = nullptr;  // Planes.
  Address addresses[3] = {};
  uint32_t detail = 0;  // A branch's target, or what else the handler needs.
  uint32_t guard = 0;
  enum : uint8_t { kAlways, kIfTrue, kIfFalse } when = kAlways;
  Flow flow = Flow::kNext;
  bool releases = false;  // It is a fence too.
};

// The driver gives a cooperative launch these words, for the barrier across its grid.
constexpr uint64_t kGridWorkspace = uint64_t{1} << 55;

// A kernel finds its module's constant bytes here.
constexpr uint64_t kModuleData = uint64_t{1} << 54;

// Shared memory starts here, as on a GPU that keeps the first kibibyte for itself.
constexpr uint32_t kSharedStart = 1024;

struct Program {
  struct Span {
    uint32_t offset, size;
  };

  std::vector<Instruction> instructions;
  std::vector<Text> texts;            // Of each instruction.
  std::vector<std::string> unknowns;  // By the detail of a kUnknown instruction.
  std::vector<uint32_t> operands;
  std::vector<std::pair<uint32_t, uint32_t>> constants;         // A plane and its value.
  std::vector<std::pair<uint32_t, uint32_t>> shared_addresses;  // The same, within a block.
  std::vector<Span> parameters;
  std::vector<char> data;
  std::array<uint32_t, 3> cluster;  // Zeros, unless the kernel fixes its cluster's size.
  uint32_t planes = 0, parameter_bytes = 0, local_bytes = 0, dynamic_shared_start = 0;
  mutable uint64_t steps_of_a_block = ~0u;  // In the last launch. Use it through std::atomic_ref.
};

Program decode(const KernelText& kernel);

// Its text in backticks, and its line of source if the module says that.
std::string quote(const Program& program, Text module, const Instruction& instruction);

}  // namespace ptx
