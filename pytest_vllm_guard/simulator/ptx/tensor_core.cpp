// What one thread hands to Blackwell's tensor cores: tcgen05.mma, cp and commit. They end in
// their order, when a warp waits for the barrier of a commit.
#include "cluster.h"
#include "decoder.h"
#include "described_matrix.h"
#include "formats.h"
#include "tensor_product.h"

namespace ptx {
namespace {

using Form = TensorProduct::Form;

// The blocks that an instruction works on. In a pair, the even one comes first.
std::vector<Memory*> blocks_of(Warp& warp, bool is_for_a_pair) {
  if (!is_for_a_pair) return {warp.memory};
  const uint32_t even = warp.memory->rank() & ~1u;
  return {&warp.cluster->block(even).memory(), &warp.cluster->block(even + 1).memory()};
}

void enqueue(Warp& warp, const Instruction& instruction, Task task) {
  task.queue = &warp.memory->tensors;
  warp.cluster->backlog.add(warp, instruction, std::move(task));
}

// Each of these is two operands, since an address has a base and an offset. Only the masks of
// disabled lanes are one each. The detail is the form.
enum Operand {
  kSums,
  kLeft,
  kRight,
  kDescription,
  kLeftScales,
  kRightScales,
  kAccumulates,
  kMasks
};

void issue_product(Warp& warp, const Instruction& instruction, Mask lanes) {
  for (int lane : Lanes{lanes}) {
    const auto word = [&](int index) { return warp.operand(instruction, index).lane[lane]; };
    const auto wide = [&](int index) {
      return wide_address(&warp.operand(instruction, index), {}, lane);
    };
    const auto address = [&](int index) { return word(2 * index) + word(2 * index + 1); };
    const Form form = reinterpret<Form>(instruction.detail);
    TensorProduct product = {form,
                             address(kSums),
                             word(2 * kDescription),
                             address(kLeftScales),
                             address(kRightScales),
                             form.is_left_in_tensors ? address(kLeft) : wide(2 * kLeft),
                             wide(2 * kRight),
                             bool(word(2 * kAccumulates) & 1),
                             {}};
    for (uint32_t i = 0; i < 2 * kQuarters; ++i) {
      product.disabled[i / kQuarters][i % kQuarters] = word(2 * kMasks + i);
    }
    const auto blocks = blocks_of(warp, form.is_for_a_pair);
    enqueue(warp, instruction, {[=] { product.compute(blocks); }});
  }
}

// Reads a value and 0, or the two terms of an address.
void read_terms(Decoder& d, Text operand, int bits = 32) {
  const bool is_address = operand.starts_with('[');
  const auto terms = split(is_address ? operand.substr(1, operand.size() - 2) : operand, "+");
  if (terms.empty() || terms.size() > 2) d.reject("the operand " + std::string(operand));
  d.read(terms[0], is_address ? 32 : bits);
  d.read(terms.size() == 2 ? terms[1] : "0");
}

uint8_t take_scales_in_a_row(Decoder& d, TensorProduct::Kind kind) {
  if (kind < TensorProduct::kMxF8F6F4) return 0;
  d.require({"block_scale"});
  const int depth = kind == TensorProduct::kMxF8F6F4 ? 32 : 64;
  if (const auto doublings = d.take_one_of({"scale_vec::1X", "scale_vec::2X", "scale_vec::4X"})) {
    return 1 << *doublings;
  }
  return depth / (d.take("block16") ? 16 : (d.ignore({"block32"}), 32));
}

bool decode_product(Decoder& d, bool is_for_a_pair) {
  const auto kind = d.take_one_of({"kind::f16", "kind::tf32", "kind::f8f6f4", "kind::i8",
                                   "kind::mxf8f6f4", "kind::mxf4", "kind::mxf4nvf4"});
  if (!kind) return false;
  Form form = {};
  form.kind = static_cast<TensorProduct::Kind>(*kind);
  form.scales_in_a_row = take_scales_in_a_row(d, form.kind);
  form.is_for_a_pair = is_for_a_pair;
  form.keeps_weights = d.take("ws");
  d.take_starting_with("collector::");  // It only saves reading a factor again.
  read_terms(d, d.take_operand());
  const Text left = d.take_operand();
  form.is_left_in_tensors = left.starts_with('[');
  read_terms(d, left, 64);
  read_terms(d, d.take_operand(), 64);
  read_terms(d, d.take_operand());
  for (int i = 0; i < 2; ++i) read_terms(d, form.scales_in_a_row ? d.take_operand() : "0");
  const Text next = d.take_operand();
  const bool has_masks = next.starts_with('{');
  read_terms(d, has_masks ? d.take_operand() : next, 1);
  size_t masks = has_masks ? d.read_vector(next) : 0;
  if (has_masks && masks != kQuarters << is_for_a_pair) return false;
  for (; masks < 2 * kQuarters; ++masks) d.read_constant(0);
  if (d.operands_left() && !form.keeps_weights) form.halvings = parse_number(d.take_operand());
  return d.emit(issue_product, reinterpret<uint32_t>(form));
}

// The strip of 32 rows that each quarter gets.
struct CopyShape {
  uint32_t chunks;
  uint32_t strips[kQuarters];
};

constexpr CopyShape kCopyShapes[] = {
    {2, {0, 1, 2, 3}}, {1, {0, 1, 2, 3}}, {1, {0, 0, 0, 0}}, {1, {0, 1, 0, 1}}, {1, {0, 0, 1, 1}}};

void copy(Memory& memory, const CopyShape& shape, TensorAddress to, uint64_t descriptor) {
  if (to.lane) throw Unknown("`tcgen05.cp` to another lane than the first");
  const DescribedMatrix matrix(memory, descriptor);
  for (uint32_t quarter = 0; quarter < kQuarters; ++quarter) {
    Plane* const columns = memory.tensors.columns(quarter, to.column, 4 * shape.chunks);
    for (uint32_t lane = 0; lane < kLanes; ++lane) {
      for (uint32_t chunk = 0; chunk < shape.chunks; ++chunk) {
        const char* words = matrix.along_depth(shape.strips[quarter] * kLanes + lane, chunk);
        for (int i = 0; i < 4; ++i)
          std::memcpy(&columns[4 * chunk + i].lane[lane], words + 4 * i, 4);
      }
    }
  }
}

// The operands are the address, the descriptor, and whether it is for a pair.
void issue_copy(Warp& warp, const Instruction& instruction, Mask lanes) {
  for (int lane : Lanes{lanes}) {
    const TensorAddress to(warp.operand(instruction, 0).lane[lane] +
                           instruction.addresses[0].offset);
    const uint64_t descriptor = wide_address(&warp.operand(instruction, 1), {}, lane);
    const CopyShape shape = kCopyShapes[instruction.detail];
    for (Memory* block : blocks_of(warp, warp.operand(instruction, 2).lane[lane])) {
      enqueue(warp, instruction, {[=] { copy(*block, shape, to, descriptor); }});
    }
  }
}

bool decode_copy(Decoder& d, bool is_for_a_pair) {
  auto shape = d.take_one_of({"128x256b", "128x128b", "32x128b", "64x128b"});
  if (shape == 2) d.require({"warpx4"});
  if (shape == 3 && !d.take("warpx2::02_13")) d.require({"warpx2::01_23"}), shape = 4;
  d.read_address(d.take_operand(), Space::kShared);  // It too has 32 bits.
  d.read(d.take_operand(), 64);
  d.read_constant(is_for_a_pair);
  return shape && d.emit(issue_copy, *shape);
}

// The operands are the barrier and, if the detail is 1, the blocks that have one at its place.
void commit(Warp& warp, const Instruction& instruction, Mask lanes) {
  for (int lane : Lanes{lanes}) {
    const uint32_t address = warp.shared_address(instruction, 0, lane);
    const Mask ranks = instruction.detail ? warp.operand(instruction, 1).lane[lane] & 0xffff
                                          : 1u << rank_of(address);
    for (uint32_t rank : Lanes{ranks}) {
      enqueue(warp, instruction,
              {.barrier = &Mbarrier::at(warp, in_block(rank, address)), .arrivals = 1});
    }
  }
}

// Triton gives it an offset in shared memory as a generic address, so only 32 bits count.
bool decode_commit(Decoder& d) {
  d.require({"mbarrier::arrive::one"});
  d.ignore({"shared::cluster"});
  d.read_address(d.take_operand(), Space::kShared);
  const bool is_multicast = d.take("multicast::cluster");
  if (is_multicast) d.read(d.take_operand());
  return d.take_type() == "b64" && d.emit(commit, is_multicast);
}

}  // namespace

bool decode_tensor_core(Decoder& d) {
  const auto what = d.is("tcgen05") ? d.take_one_of({"mma", "cp", "commit"}) : std::nullopt;
  if (!what) return false;
  const bool is_for_a_pair = d.take("cta_group::2");
  if (!is_for_a_pair) d.require({"cta_group::1"});
  if (*what == 0) return decode_product(d, is_for_a_pair);
  return *what == 1 ? decode_copy(d, is_for_a_pair) : decode_commit(d);
}

}  // namespace ptx
