// Branches, exits and barriers, which the scheduler carries out, and what has no effect here.
#include "decoder.h"
#include "errors.h"

namespace ptx {
namespace {

void do_nothing(Warp&, const Instruction&, Mask) {}

bool decode_barrier(Decoder& d) {
  if (d.take("warp")) {
    d.require({"sync"});
    d.gather(d.take_operand());
    return d.emit(do_nothing);
  }
  d.ignore({"aligned", "cta"});
  const auto arrives = d.take_one_of({"sync", "arrive"});
  if (!arrives) return false;
  d.read(d.take_operand());
  d.read(d.operands_left() ? d.take_operand() : "0");
  return d.emit(*arrives ? Flow::kArrival : Flow::kBarrier);
}

// All memory is ordered here, no kernel overlaps another, and registers are not scarce.
bool has_no_effect(Decoder& d) {
  for (Text opcode : {"fence", "membar", "griddepcontrol", "nanosleep", "prefetch", "setmaxnreg"}) {
    if (!d.is(opcode)) continue;
    while (d.take_starting_with("")) continue;
    while (!d.next_type().empty()) d.take_type();
    while (d.operands_left()) d.take_operand();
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
  if (d.is("ret") || d.is("exit")) return d.emit(Flow::kExit);
  if (d.is("bar") || d.is("barrier")) return decode_barrier(d);
  if (d.is("trap") || d.is("brkpt")) {
    return d.emit([](Warp&, const Instruction&, Mask) { throw Fault("the kernel gave up"); });
  }
  return has_no_effect(d) && emit_nothing(d);
}

}  // namespace ptx
