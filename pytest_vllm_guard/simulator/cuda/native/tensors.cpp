// Where each tensor lies within the segments of torch's caching allocator.
//
// A tensor is forgotten only when another takes its place, since a graph goes on using those that
// were freed during its capture. Graphs share a pool, so a replay places its own tensors again.
//
// Kernels often read a little past a tensor and drop what they get, which harms no GPU. So the gap
// behind each one reads as NaN, and only a write to it is a fault.
#include <algorithm>
#include <vector>

#include "allocations.h"
#include "capture.h"
#include "log.h"

namespace guard {
namespace {

constexpr uint64_t kGap = 512;  // As in torch/tensor_bounds.cpp.

std::string& gap() {
  static auto* bytes = new std::string(kGap, '\xff');
  return *bytes;
}

struct Tensor {
  uint64_t address, size;
};

// In the order of their addresses. Each launch walks through them, which is slow in a tree.
std::vector<Tensor>& tensors() {
  static auto* known = new std::vector<Tensor>;
  return *known;
}

std::vector<Tensor>::iterator first_from(uint64_t address) {
  return std::partition_point(tensors().begin(), tensors().end(),
                              [=](const Tensor& each) { return each.address < address; });
}

void place_tensor(uint64_t address, uint64_t size) {
  auto held = lock();
  forget_tensors(address, size + kGap);
  tensors().insert(first_from(address), {address, size});
}

}  // namespace

void forget_tensors(uint64_t address, uint64_t size) {
  auto first = first_from(address);
  if (first != tensors().begin() &&
      std::prev(first)->address + std::prev(first)->size + kGap > address) {
    --first;
  }
  tensors().erase(first, first_from(address + size));
}

void add_tensors_of(ptx::Region allocation, std::vector<ptx::Region>& regions) {
  const auto first = first_from(allocation.address);
  const auto last = first_from(allocation.address + allocation.size);
  if (first == last) regions.push_back(allocation);
  for (auto at = first; at != last; ++at) {
    regions.push_back(
        {at->address, at->size, allocation.bytes + (at->address - allocation.address)});
    regions.push_back({at->address + at->size, kGap, gap().data()});
  }
}

bool take_write_to_a_gap() {
  if (gap().find_first_not_of('\xff') == gap().npos) return false;
  std::fill(gap().begin(), gap().end(), '\xff');
  return true;
}

void remove_gaps(std::vector<ptx::Region>& regions) {
  const auto is_gap = [](const ptx::Region& each) { return each.bytes == gap().data(); };
  regions.erase(std::remove_if(regions.begin(), regions.end(), is_gap), regions.end());
}

}  // namespace guard

extern "C" void guard_note_tensor(uint64_t address, uint64_t size) {
  guard::place_tensor(address, size);
  if (!guard::capturing_stream()) return;
  guard::add_node([=] {
    guard::place_tensor(address, size);
    return guard::Work();
  });
}
