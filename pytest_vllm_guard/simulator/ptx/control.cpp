// Branches, exits and barriers, which the scheduler carries out, and what has no effect here.
#include <atomic>
#include <functional>

#include "decoder.h"
#include "errors.h"
#include "lanewise.h"

namespace ptx {
namespace {

void do_nothing(Warp&, const Instruction&, Mask) {}

bool decode_counting_barrier(Decoder& d) {
  const auto count = d.take_one_of({"popc", "and", "or"});
  if (!count || d.take_type() != (*count ? "pred" : "u32")) return false;
  const Text result = d.take_operand();
  d.read(d.take_operand());
  d.read(d.operands_left() == 2 ? d.take_operand() : "0");
  d.write(result);
  d.read(d.take_operand(), 1);
  return d.emit(Flow::kBarrier, nullptr, kHowMany + *count);
}

bool decode_barrier(Decoder& d) {
  if (d.take("warp")) {
    d.require({"sync"});
    d.gather(d.take_operand());
    return d.emit(do_nothing);
  }
  d.ignore({"aligned", "cta"});
  if (d.take("red")) return decode_counting_barrier(d);
  const auto arrives = d.take_one_of({"sync", "arrive"});
  if (!arrives) return false;
  d.read(d.take_operand());
  d.read(d.operands_left() ? d.take_operand() : "0");
  return d.emit(*arrives ? Flow::kArrival : Flow::kBarrier);
}

// It becomes a comparison and a branch for each label.
bool decode_indexed_branch(Decoder& d) {
  d.require({"idx"});
  d.ignore({"uni"});
  const Text index = d.take_operand();
  uint64_t number = 0;
  for (Text label : d.table_of_labels(d.take_operand())) {
    d.write("_", 1);
    d.read(index);
    d.read_constant(number++);
    d.emit(run_lanewise<std::equal_to<>, U32, U32, U32>);
    d.start_another();
    d.read_special(kSink);
    d.instruction().when = Instruction::kIfTrue;
    d.emit(Flow::kBranch, nullptr, d.label(label));
    d.start_another();
  }
  return d.emit([](Warp&, const Instruction&, Mask) { throw Fault("a branch past its table"); });
}

void fence(Warp& warp, const Instruction&, Mask) {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (warp.watch) warp.watch->fence();
}

// Takes the whole statement, if it has one of these opcodes.
bool take_whole(Decoder& d, std::initializer_list<Text> opcodes) {
  for (Text opcode : opcodes) {
    if (!d.is(opcode)) continue;
    d.take_the_rest();
    return true;
  }
  return false;
}

}  // namespace

bool emit_nothing(Decoder& d) { return d.emit(do_nothing); }

bool decode_control(Decoder& d) {
  if (d.is("bra")) {
    d.ignore({"uni"});
    return d.emit(Flow::kBranch, nullptr, d.label(d.take_operand()));
  }
  if (d.is("brx")) return decode_indexed_branch(d);
  if (d.is("ret") && d.is_in_a_function())
    return d.emit(Flow::kBranch, nullptr, d.label(kReturnLabel));
  if (d.mentions("__assertfail") && take_whole(d, {"call"})) {
    return d.emit([](Warp&, const Instruction&, Mask) { throw Fault("an assertion failed"); });
  }
  if (d.mentions("vprintf") && take_whole(d, {"call"})) return emit_nothing(d);
  if (d.is("ret") || d.is("exit")) return d.emit(Flow::kExit);
  if (d.is("bar") || d.is("barrier")) return decode_barrier(d);
  if (d.is("trap") || d.is("brkpt")) {
    return d.emit([](Warp&, const Instruction&, Mask) { throw Fault("the kernel gave up"); });
  }
  if (take_whole(d, {"fence", "membar"})) return d.emit(fence);
  // No kernel overlaps another here, registers are not scarce, and there are no caches.
  return take_whole(d, {"createpolicy", "griddepcontrol", "nanosleep", "prefetch", "setmaxnreg"}) &&
         emit_nothing(d);
}

}  // namespace ptx
