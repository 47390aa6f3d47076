// Where each tensor lies within the segments of torch's caching allocator.
//
// A tensor is forgotten only when another takes its place, since a graph goes on using those that
// were freed during its capture. Graphs share a pool, so a replay places its own tensors again.
#include <map>

#include "allocations.h"
#include "capture.h"
#include "log.h"

namespace guard {
namespace {

// The size of each, by its address.
std::map<uint64_t, uint64_t>& tensors() {
  static auto* known = new std::map<uint64_t, uint64_t>;
  return *known;
}

void place_tensor(uint64_t address, uint64_t size) {
  auto held = lock();
  forget_tensors(address, size);
  tensors()[address] = size;
}

}  // namespace

void forget_tensors(uint64_t address, uint64_t size) {
  auto first = tensors().lower_bound(address);
  if (first != tensors().begin() && std::prev(first)->first + std::prev(first)->second > address) {
    --first;
  }
  tensors().erase(first, tensors().lower_bound(address + size));
}

void add_tensors_of(ptx::Region allocation, std::vector<ptx::Region>& regions) {
  const auto first = tensors().lower_bound(allocation.address);
  const auto last = tensors().lower_bound(allocation.address + allocation.size);
  if (first == last) regions.push_back(allocation);
  for (auto at = first; at != last; ++at) {
    regions.push_back({at->first, at->second, allocation.bytes + (at->first - allocation.address)});
  }
}

}  // namespace guard

extern "C" void guard_note_tensor(uint64_t address, uint64_t size) {
  guard::place_tensor(address, size);
  if (guard::capturing_stream()) guard::add_to_replay([=] { guard::place_tensor(address, size); });
}
