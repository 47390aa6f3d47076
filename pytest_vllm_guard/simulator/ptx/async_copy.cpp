// cp.async, from global to shared memory.
#include <bit>

#include "cluster.h"
#include "decoder.h"
#include "errors.h"

namespace ptx {
namespace {

// Its operands are the destination, the source and the bytes to read. The detail is the size.
void issue(Warp& warp, const Instruction& instruction, Mask lanes) {
  const uint32_t size = instruction.detail;
  const Plane* source = &warp.operand(instruction, 1);
  const Plane& copied = warp.operand(instruction, 2);
  Mask whole = 0;
  for (int lane = 0; lane < kLanes; ++lane) whole |= Mask{copied.lane[lane] == size} << lane;
  Memory::Pointers to, from;
  Memory& memory = *warp.memory;
  memory.locate(&warp.operand(instruction, 0), instruction.addresses[0], warp.index, lanes, size,
                Use::kNone, to);
  memory.locate(source, instruction.addresses[1], warp.index, lanes & whole, size, Use::kPeek,
                from);
  for (int lane : Lanes{lanes & ~whole}) {
    const uint32_t part = copied.lane[lane];
    if (part > size) throw Fault("a copy reads more bytes than it writes");
    const uint64_t address = wide_address(source, instruction.addresses[1], lane);
    from[lane] = part ? memory.at(Space::kGlobal, address, part, size, 0, Use::kPeek) : nullptr;
  }
  const uint32_t serial = warp.copies_issued++, issue = warp.watch ? warp.watch->issue() : 0;
  for (int lane : Lanes{lanes}) {
    __builtin_prefetch(from[lane]);
    warp.copies.push_back({to[lane], from[lane], warp.committed_groups[lane], serial, issue,
                           static_cast<uint8_t>(lane), static_cast<uint8_t>(size),
                           static_cast<uint8_t>(copied.lane[lane])});
  }
}

void commit(Warp& warp, const Instruction&, Mask lanes) {
  for (int lane = 0; lane < kLanes; ++lane) warp.committed_groups[lane] += lanes >> lane & 1;
}

template <typename IsDue>
void land(Warp& warp, Mask lanes, IsDue is_due) {
  auto kept = warp.copies.begin();
  for (const PendingCopy& copy : warp.copies) {
    if (!(lanes >> copy.lane & 1) || !is_due(copy)) {
      *kept++ = copy;
      continue;
    }
    if (warp.watch) {
      warp.watch->finish(copy.issue, nullptr);
      warp.memory->report_write(copy.to, copy.size);
    }
    if (copy.copied == 16) {
      std::memcpy(copy.to, copy.from, 16);
    } else if (copy.size == 16 && !copy.copied) {
      std::memset(copy.to, 0, 16);
    } else {
      std::memset(copy.to, 0, copy.size);
      if (copy.copied) std::memcpy(copy.to, copy.from, copy.copied);
    }
  }
  warp.copies.erase(kept, warp.copies.end());
}

// The detail is the number of groups that may stay. With -1, copies in no group yet land too.
void wait(Warp& warp, const Instruction& instruction, Mask lanes) {
  land(warp, lanes, [&](const PendingCopy& copy) {
    return int32_t(warp.committed_groups[copy.lane] - copy.group) > int32_t(instruction.detail);
  });
}

// Without `.noinc`, the barrier waits for this besides its arrivals. The detail is 1 with it.
void arrive_on_landing(Warp& warp, const Instruction& instruction, Mask rest) {
  while (rest) {
    Mbarrier& barrier = Mbarrier::at(warp, instruction, 0, first_of(rest));
    Mask lanes = 0;
    for (int lane : Lanes{rest}) {
      lanes |= Mask{&Mbarrier::at(warp, instruction, 0, lane) == &barrier} << lane;
    }
    rest &= ~lanes;
    const int32_t extra = !instruction.detail;
    if (extra) barrier.count(warp, 0, extra);
    const auto work = [&warp, &instruction, lanes, issued = warp.copies_issued] {
      land(warp, lanes, [&](const PendingCopy& copy) { return copy.serial < issued; });
      if (warp.watch) warp.watch->step(warp.number, instruction);
    };
    warp.cluster->backlog.add(
        warp, instruction,
        {work, nullptr, &barrier, instruction.detail * std::popcount(lanes), -extra});
  }
}

}  // namespace

void land_all_copies(Warp& warp) {
  land(warp, kAllLanes, [](const PendingCopy&) { return true; });
}

bool decode_async_copy(Decoder& d) {
  if (!d.is("cp") || !d.take("async")) return false;
  if (d.take("commit_group")) return d.emit(commit);
  if (d.take("wait_group")) return d.emit(wait, parse_number(d.take_operand()));
  if (d.take("wait_all")) return d.emit(wait, -1);
  if (d.take("mbarrier")) {
    d.require({"arrive"});
    d.read_address(d.take_operand(), d.take_space());
    return d.take_type() == "b64" && d.emit(arrive_on_landing, d.take("noinc"));
  }
  d.require({"global"});
  if (d.take_space() != Space::kShared || !d.take_one_of({"ca", "cg"})) return false;
  const bool has_policy = d.take("L2::cache_hint");
  d.take_starting_with("L2::");
  d.read_address(d.take_operand(), Space::kShared);
  d.read_address(d.take_operand(), Space::kGlobal);
  const Text size = d.take_operand(),
             copied = d.operands_left() > has_policy ? d.take_operand() : size;
  if (has_policy) d.take_operand();
  if (d.is_predicate(copied)) d.reject("a predicate to ignore its source");
  d.read(copied);
  return d.emit(issue, parse_number(size));
}

}  // namespace ptx
