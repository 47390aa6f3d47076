#include "registers.h"

#include <numeric>

namespace ptx {
namespace {

constexpr uint32_t kUnset = ~0u;

struct Life {
  uint32_t first = kUnset, last = 0;
  bool is_brief = false;
};

std::vector<Life> lives_of(const std::vector<Mention>& mentions,
                           const std::vector<bool>& starts_run, uint32_t register_count) {
  std::vector<uint32_t> run_of(starts_run.begin(), starts_run.end());
  std::partial_sum(run_of.begin(), run_of.end(), run_of.begin());
  std::vector<Life> lives(register_count);
  for (const Mention& mention : mentions) {
    Life& life = lives[mention.number];
    if (life.first == kUnset) life = {mention.instruction, 0, mention.number >= kSpecialPlanes};
    life.last = mention.instruction;
    const bool needs_earlier_value = life.last == life.first && !mention.replaces;
    if (needs_earlier_value || run_of[life.last] != run_of[life.first]) life.is_brief = false;
  }
  return lives;
}

}  // namespace

Placement place_registers(const std::vector<Mention>& mentions, const std::vector<bool>& starts_run,
                          uint32_t register_count) {
  std::vector<Life> lives = lives_of(mentions, starts_run, register_count);
  Placement placed = {std::vector<uint32_t>(register_count, kUnset), kSpecialPlanes};
  std::iota(placed.plane_of.begin(), placed.plane_of.begin() + kSpecialPlanes, 0);
  std::vector<uint32_t> spare[2];  // Narrow and wide.
  std::vector<Mention> ending;
  for (const Mention& mention : mentions) {
    if (!ending.empty() && ending.back().instruction != mention.instruction) {
      for (const Mention& ended : ending) {
        spare[ended.is_wide].push_back(placed.plane_of[ended.number]);
      }
      ending.clear();
    }
    Life& life = lives[mention.number];
    uint32_t& plane = placed.plane_of[mention.number];
    auto& free = spare[mention.is_wide];
    if (plane == kUnset && life.is_brief && !free.empty()) {
      plane = free.back();
      free.pop_back();
    } else if (plane == kUnset) {
      plane = placed.planes;
      placed.planes += 1 + mention.is_wide;
    }
    if (life.is_brief && life.last == mention.instruction) {
      ending.push_back(mention);
      life.is_brief = false;  // This instruction may name it again.
    }
  }
  return placed;
}

}  // namespace ptx
