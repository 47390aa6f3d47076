// What the blocks of a cluster do together: addresses in one another's shared memory, their
// barrier, stores that a barrier awaits, and taking over the work of a cluster yet to start.
#include "cluster.h"
#include "lanewise.h"

namespace ptx {
namespace {

template <typename U>
bool decode_mapping(Decoder& d) {
  using T = typename U::Value;
  return lanewise<U, U, U32>(d, [](T address, uint32_t rank) -> T {
    return (address & ~T{0xffu << kRankShift}) | rank << kRankShift;
  });
}

void arrive(Warp& warp, const Instruction&, Mask lanes) {
  warp.at_cluster_barrier |= lanes;
  ++warp.signals;
  if (warp.watch) warp.watch->arrive(warp.cluster);
  warp.cluster->settle_barrier();
}

void wait(Warp& warp, const Instruction& instruction, Mask lanes) {
  if (lanes & ~warp.past_cluster_barrier) warp.cluster->settle_barrier();  // A warp may have left.
  const bool passes = !(lanes & ~warp.past_cluster_barrier);
  warp.operand(instruction, 0) = filled_with(passes);
  if (!passes) return;
  warp.past_cluster_barrier &= ~lanes;
  if (warp.watch) warp.watch->pass(warp.cluster, warp.number);
}

bool decode_barrier(Decoder& d) {
  d.ignore({"aligned", "release", "relaxed", "acquire"});
  if (d.take("arrive")) return d.emit(arrive);
  d.require({"wait"});
  d.write("_", 1);
  return d.emit(Flow::kWait, wait);
}

using Words16 = std::array<uint32_t, 4>;

void store_later(Warp& warp, const Instruction& instruction, uint32_t address, uint32_t barrier,
                 Words16 words, uint32_t size) {
  const auto store = [&warp, address, words, size] {
    std::memcpy(warp.memory->at(Space::kShared, address, size, size, 0, Use::kWrite), &words, size);
  };
  warp.cluster->backlog.add(
      warp, instruction,
      {.work = store, .barrier = &Mbarrier::at(warp, barrier), .bytes = -int32_t(size)});
}

// The operands are the address, the barrier, and as many values as the detail says.
template <int kPlanes>
void store_async(Warp& warp, const Instruction& instruction, Mask lanes) {
  const uint32_t count = instruction.detail * kPlanes;
  for (int lane : Lanes{lanes}) {
    Words16 words;
    for (uint32_t i = 0; i < count; ++i) {
      words[i] = (&warp.operand(instruction, 2 + i / kPlanes))[i % kPlanes].lane[lane];
    }
    store_later(warp, instruction, warp.shared_address(instruction, 0, lane),
                warp.shared_address(instruction, 1, lane), words, 4 * count);
  }
}

bool decode_store(Decoder& d) {
  d.require({"mbarrier::complete_tx::bytes"});
  d.ignore({"weak", "cluster", "v2", "v4"});
  if (d.take_space() != Space::kShared) return false;
  const int bits = bits_of(d.take_type());
  const Text address = d.take_operand(), values = d.take_operand();
  d.read_address(address, Space::kShared);
  d.read_address(d.take_operand(), Space::kShared);
  const size_t count = d.read_vector(values, bits);
  if (bits < 32 || count * bits > 8 * sizeof(Words16)) return false;
  return d.emit(bits == 64 ? store_async<2> : store_async<1>, count);
}

// The answer is opaque. Ours fits in the 64 bits that we keep of a register of 128: the first
// block's x plus one, or zero if no cluster was cancelled, and then its y and z.
void try_to_cancel(Warp& warp, const Instruction& instruction, Mask lanes) {
  Cluster& cluster = *warp.cluster;
  for (int lane : Lanes{lanes}) {
    Words16 answer = {};
    if (const auto number = cluster.take_over()) {
      const auto [x, y, z] = cluster.first_block_of(*number);
      answer = {x + 1, y | z << 16};
    }
    const uint32_t address = warp.shared_address(instruction, 0, lane);
    const uint32_t barrier = warp.shared_address(instruction, 1, lane);
    const Mask ranks = instruction.detail ? (1u << cluster.size()) - 1 : 1u << rank_of(address);
    for (uint32_t rank : Lanes{ranks}) {
      store_later(warp, instruction, in_block(rank, address), in_block(rank, barrier), answer,
                  sizeof answer);
    }
  }
}

// The operands are the answer, then a result for each bit of the detail: x, y, z and success.
void read_answer(Warp& warp, const Instruction& instruction, Mask lanes) {
  const Plane* answer = &warp.operand(instruction, 0);
  for (int lane : Lanes{lanes}) {
    const uint32_t low = answer[0].lane[lane], high = answer[1].lane[lane];
    const uint32_t parts[] = {low - 1, high & 0xffff, high >> 16, low != 0};
    int operand = 1;
    for (int part : Lanes{instruction.detail}) {
      warp.operand(instruction, operand++).lane[lane] = parts[part];
    }
  }
}

bool decode_launch_control(Decoder& d) {
  d.require({"b128"});
  if (d.take("try_cancel")) {
    d.require({"async", "mbarrier::complete_tx::bytes"});
    if (d.take_space() != Space::kShared) return false;
    for (int i = 0; i < 2; ++i) d.read_address(d.take_operand(), Space::kShared);
    return d.emit(try_to_cancel, d.take("multicast::cluster::all"));
  }
  d.require({"query_cancel"});
  const auto part = d.take_one_of(
      {"get_first_ctaid::x", "get_first_ctaid::y", "get_first_ctaid::z", "is_canceled"});
  if (!part) d.require({"get_first_ctaid", "v4"});
  d.take_type();
  const Text results = d.take_operand();
  d.read(d.take_operand(), 64);
  return d.write_vector(results) == (part ? 1 : 4) &&
         d.emit(read_answer, part ? 1u << *part : 0b111);
}

}  // namespace

bool decode_cluster_work(Decoder& d) {
  if (d.is("barrier") && d.take("cluster")) return decode_barrier(d);
  if (d.is("st") && d.take("async")) return decode_store(d);
  if (d.is("clusterlaunchcontrol")) return decode_launch_control(d);
  if (!d.is("mapa")) return false;
  d.ignore({"shared::cluster"});
  return bits_of(d.take_type()) == 64 ? decode_mapping<U64>(d) : decode_mapping<U32>(d);
}

}  // namespace ptx
