#include "memory.h"

#include <algorithm>
#include <string>

#include "errors.h"
#include "warp.h"

namespace ptx {
namespace {

using std::to_string;

// Beyond this, an address says nothing about the allocation before it.
constexpr uint64_t kNearby = 1 << 20;

Fault out_of_bounds(uint32_t size, int64_t offset, const char* what, uint64_t room) {
  return Fault("out-of-bounds access: " + to_string(size) + " bytes at offset " +
               to_string(offset) + " of " + what + " of " + to_string(room) + " bytes");
}

char* within(char* bytes, uint64_t room, int64_t offset, uint32_t size, const char* what) {
  if (offset < 0 || offset + uint64_t{size} > room) throw out_of_bounds(size, offset, what, room);
  return bytes + offset;
}

}  // namespace

size_t Memory::shared_stride(const Program& program, const Job& job) {
  return (program.dynamic_shared_start + job.shared_bytes + kSharedStart - 1) / kSharedStart *
         kSharedStart;
}

Memory::Memory(const Program& program, const Job& job, uint32_t rank, char* cluster_shared,
               Watch* watch)
    : job_(job),
      rank_(rank),
      blocks_(job.cluster[0] * job.cluster[1] * job.cluster[2]),
      local_bytes_(program.local_bytes),
      shared_end_(program.dynamic_shared_start + job.shared_bytes),
      shared_stride_(shared_stride(program, job)),
      cluster_shared_(cluster_shared),
      shared_(cluster_shared + rank * shared_stride_),
      watch_(watch),
      local_(size_t{local_bytes_} * job.block[0] * job.block[1] * job.block[2]),
      parameters_(program.parameter_bytes) {
  for (size_t i = 0; i < program.parameters.size(); ++i) {
    const auto [offset, size] = program.parameters[i];
    std::memcpy(&parameters_[offset], job.arguments[i], size);
  }
}

void Memory::spoil() {
  tensors.start_block();
  std::fill_n(shared_, shared_end_, '\xff');
  std::fill(local_.begin(), local_.end(), '\xff');
}

char* Memory::global(uint64_t address, uint32_t size) {
  if (address - recent_.address >= recent_.size) {
    const Region* next = std::partition_point(job_.regions, job_.regions + job_.region_count,
                                              [&](auto& each) { return each.address <= address; });
    if (next == job_.regions || address - next[-1].address > next[-1].size + kNearby) {
      throw Fault("out-of-bounds access: " + to_string(size) + " bytes outside every allocation");
    }
    if (!next[-1].bytes) throw Fault(kWithheld);
    recent_ = next[-1];
  }
  return within(recent_.bytes, recent_.size, address - recent_.address, size, "an allocation");
}

char* Memory::at(Space space, uint64_t address, uint32_t size, uint32_t alignment, int thread,
                 Use use) {
  if (address & (alignment - 1)) {
    throw Fault("misaligned access: an address that is no multiple of " + to_string(alignment));
  }
  for (Space window : {Space::kShared, Space::kLocal, Space::kParameter}) {
    if (space == Space::kGeneric && (address ^ window_of(window)) >> kSpaceShift == 0) {
      space = window;
      address -= window_of(window);
    }
  }
  const auto watched = [&](uint64_t place, char* bytes) {
    return watch_ && use != Use::kNone ? watch_->visit(place, bytes, size, use) : bytes;
  };
  switch (space) {
    case Space::kShared: {
      const uint64_t rank = address >> kRankShift < blocks_ ? address >> kRankShift : rank_;
      return watched(
          window_of(space) + address,
          within(cluster_shared_ + rank * shared_stride_ + kSharedStart, shared_end_ - kSharedStart,
                 address - (rank << kRankShift) - kSharedStart, size, "shared memory"));
    }
    case Space::kLocal:
      return within(local_.data() + size_t{local_bytes_} * thread, local_bytes_, address, size,
                    "local memory");
    case Space::kParameter:
      return within(parameters_.data(), parameters_.size(), address, size, "parameters");
    default:
      return watched(address, global(address, size));
  }
}

void Memory::report_write(char* bytes, uint32_t size) {
  const size_t offset = bytes - cluster_shared_;
  const uint32_t address = in_block(offset / shared_stride_, offset % shared_stride_);
  watch_->visit(window_of(Space::kShared) + address, bytes, size, Use::kWrite);
}

char* Memory::at(const Plane* base, Address address, int warp, int lane, uint32_t size, Use use) {
  const bool is_wide = address.space == Space::kGeneric || address.space == Space::kGlobal;
  const uint64_t sum =
      is_wide ? wide_address(base, address, lane) : base->lane[lane] + address.offset;
  return at(address.space, sum, size, size, warp * kLanes + lane, use);
}

// Lanes whose bytes follow one another, or that read the same, are one access. `start` is at
// `place`.
void Memory::report(uint64_t place, const char* start, Mask lanes, uint32_t size, Use use,
                    Pointers& pointers) {
  if (!watch_ || use == Use::kNone) return;
  while (lanes) {
    char* const first = pointers[first_of(lanes)];
    const uint64_t own_place = place + (first - start), room = kPageBytes - own_place % kPageBytes;
    uint64_t length = 0;
    Mask run = 0;
    for (int lane : Lanes{lanes}) {
      const uint64_t offset = pointers[lane] - first;
      if (offset > length || offset >= room || (offset < length && is_write(use))) break;
      length = std::max(length, offset + size);
      run |= 1u << lane;
    }
    char* const given = watch_->visit(own_place, first, length, use);
    for (int lane : Lanes{given == first ? 0 : run})
      pointers[lane] = given + (pointers[lane] - first);
    lanes &= ~run;
  }
}

void Memory::locate(const Plane* base, Address address, int warp, Mask lanes, uint32_t size,
                    Use use, Pointers& pointers) {
  // The usual cases are checked for all lanes at once. The slow way then finds the culprit.
  if (address.space == Space::kShared && shared_end_ >= kSharedStart + size) {
    const uint32_t last = shared_end_ - kSharedStart - size;
    const uint32_t offset = address.offset - in_block(rank_, 0);
    char* const bytes = shared_;
    uint32_t wrong = 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      const uint32_t sum = base->lane[lane] + offset;
      wrong |= ((sum - kSharedStart > last) | (sum & (size - 1))) & spread(lanes, lane);
      pointers[lane] = bytes + sum;
    }
    if (!wrong)
      return report(window_of(Space::kShared) + in_block(rank_, 0), bytes, lanes, size, use,
                    pointers);
  } else if (address.space == Space::kGlobal && lanes) {
    at(base, address, warp, first_of(lanes), size, Use::kNone);
    const Region region = recent_;
    uint64_t wrong = 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      const uint64_t offset = wide_address(base, address, lane) - region.address;
      wrong |= ((offset > region.size - size) | (offset & (size - 1))) & spread(lanes, lane);
      pointers[lane] = region.bytes + offset;
    }
    if (!wrong) return report(region.address, region.bytes, lanes, size, use, pointers);
  }
  for (int lane : Lanes{lanes}) pointers[lane] = at(base, address, warp, lane, size, use);
}

}  // namespace ptx
