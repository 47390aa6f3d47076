#include "mbarrier.h"

#include "cluster.h"
#include "decoder.h"
#include "errors.h"

namespace ptx {

Mbarrier& Mbarrier::at(Warp& warp, const Instruction& instruction, int operand, int lane) {
  return *reinterpret_cast<Mbarrier*>(warp.memory->at(&warp.operand(instruction, operand),
                                                      instruction.addresses[0], warp.index, lane,
                                                      sizeof(Mbarrier), Use::kNone));
}

Mbarrier& Mbarrier::at(Warp& warp, uint32_t shared_address) {
  return *reinterpret_cast<Mbarrier*>(warp.memory->at(
      Space::kShared, shared_address, sizeof(Mbarrier), sizeof(Mbarrier), 0, Use::kNone));
}

void Mbarrier::init(uint32_t arrivals) {
  expected_ = pending_ = arrivals;
  bytes_ = phase_ = 0;
}

void Mbarrier::count(Warp& warp, uint32_t arrivals, int32_t bytes_to_come) {
  if (arrivals > pending_) throw Fault("an mbarrier has more arrivals than it expects");
  ++warp.signals;
  pending_ -= arrivals;
  bytes_ += bytes_to_come;
  if (warp.watch) warp.watch->arrive(this);
  if (pending_ || bytes_) return;
  if (warp.watch) warp.watch->complete(this);
  phase_ ^= 1;
  pending_ = expected_;
}

namespace {

// A commit that nobody awaits ends about when the awaited one before it does, so it comes first.
void reset(Warp& warp, const Instruction& instruction, int lane, uint32_t arrivals) {
  Mbarrier& barrier = Mbarrier::at(warp, instruction, 0, lane);
  while (warp.cluster->backlog.finish_phase(barrier)) continue;
  barrier.init(arrivals);
}

void init(Warp& warp, const Instruction& instruction, Mask lanes) {
  for (int lane : Lanes{lanes})
    reset(warp, instruction, lane, warp.operand(instruction, 1).lane[lane]);
}

// It then expects no arrival, so one that comes is a fault.
void invalidate(Warp& warp, const Instruction& instruction, Mask lanes) {
  for (int lane : Lanes{lanes}) reset(warp, instruction, lane, 0);
}

// Its operands are the barrier, the arrivals, the bytes and, if the detail is 1, a state to keep.
// That state is opaque, and ours is the parity of the phase in which the lane arrived.
void arrive(Warp& warp, const Instruction& instruction, Mask lanes) {
  for (int lane : Lanes{lanes}) {
    Mbarrier& barrier = Mbarrier::at(warp, instruction, 0, lane);
    const uint32_t arrivals = warp.operand(instruction, 1).lane[lane];
    if (arrivals && barrier.awaits_only_bytes()) {  // Nobody waited for the phase before.
      warp.cluster->backlog.finish_phase(barrier);
      if (warp.watch) warp.watch->step(warp.number, instruction);
    }
    const uint32_t phase = barrier.phase();
    barrier.count(warp, arrivals, warp.operand(instruction, 2).lane[lane]);
    if (!instruction.detail) continue;
    Plane* state = &warp.operand(instruction, 3);
    state[0].lane[lane] = phase;
    state[1].lane[lane] = 0;
  }
}

void complete_bytes(Warp& warp, const Instruction& instruction, Mask lanes) {
  for (int lane : Lanes{lanes}) {
    Mbarrier::at(warp, instruction, 0, lane)
        .count(warp, 0, -warp.operand(instruction, 1).lane[lane]);
  }
}

void test(Warp& warp, const Instruction& instruction, Mask lanes) {
  const Mbarrier* previous = nullptr;
  for (int lane : Lanes{lanes}) {
    Mbarrier& barrier = Mbarrier::at(warp, instruction, 1, lane);
    const bool has_passed = barrier.has_passed(warp.operand(instruction, 2).lane[lane]);
    warp.operand(instruction, 0).lane[lane] = has_passed;
    if (&barrier == std::exchange(previous, &barrier)) continue;
    if (!has_passed) warp.cluster->backlog.await(barrier);
    if (has_passed && warp.watch) warp.watch->pass(&barrier, warp.number);
  }
}

}  // namespace

bool decode_mbarrier(Decoder& d) {
  if (!d.is("mbarrier") || d.take_type() != "b64") return false;
  const Space space = d.take_space();
  d.ignore({"release", "acquire", "relaxed", "cta", "cluster"});
  if (d.take("init")) {
    d.read_address(d.take_operand(), space);
    d.read(d.take_operand());
    return d.emit(init);
  }
  if (d.take("inval")) {
    d.read_address(d.take_operand(), space);
    return d.emit(invalidate);
  }
  if (d.take("arrive")) {
    const Text state = d.take_operand();
    d.read_address(d.take_operand(), space);
    const bool expects_bytes = d.take("expect_tx");
    d.read(!expects_bytes && d.operands_left() ? d.take_operand() : "1");
    d.read(expects_bytes ? d.take_operand() : "0");
    if (state != "_") d.write(state, 64);
    return d.emit(arrive, state != "_");
  }
  if (const auto completes = d.take_one_of({"expect_tx", "complete_tx"})) {
    d.read_address(d.take_operand(), space);
    if (!*completes) d.read_constant(0);
    d.read(d.take_operand());
    return d.emit(*completes ? complete_bytes : arrive);
  }
  if (!d.take_one_of({"try_wait", "test_wait"})) return false;
  d.ignore({"parity"});
  d.write(d.take_operand(), 1);
  d.read_address(d.take_operand(), space);
  d.read(d.take_operand());
  if (d.operands_left()) d.take_operand();  // How long to try.
  return d.emit(Flow::kPoll, test);
}

}  // namespace ptx
