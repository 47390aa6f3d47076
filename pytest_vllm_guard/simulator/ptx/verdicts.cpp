#include "verdicts.h"

#include <deque>
#include <set>
#include <span>
#include <unordered_set>
#include <variant>

namespace ptx {
namespace {

using Causes = std::span<const uint32_t>;

constexpr size_t kMostAlone = 16;

class Replay : public Watch {
 public:
  Replay(uint32_t warps, const Conflicts& conflicts, Causes causes, bool gives_zeros)
      : Watch(warps),
        conflicts_(conflicts),
        gives_zeros_(gives_zeros),
        is_tried_(conflicts.causes().size()) {
    for (uint32_t cause : causes) is_tried_[cause] = true;
    for (const auto& [read, doubt] : conflicts.doubts()) {
      if (is_tried_[doubt.cause]) doubted_.insert(read.instruction);
    }
  }

  char* visit(uint64_t place, char* bytes, uint32_t size, Use use) override {
    if (!is_shared(place)) bytes = in_private(place, bytes, size, use);
    const Instruction* reader = actor().instruction;
    if (recent_.first != reader) recent_ = {reader, doubted_.contains(reader)};
    return recent_.second && !is_write(use) ? with_other_values(place, bytes, size, use) : bytes;
  }

  Output output() const {
    Output output;
    copies_.for_each_cell([&](uint64_t place, const Page& page, uint32_t index) {
      const uint32_t start = index * kCellBytes;
      output.add(place, page.initial + start, page.bytes + start, page.written[index],
                 page.unread[index]);
    });
    return output;
  }

 private:
  struct Page {
    alignas(kCellBytes) char bytes[kPageBytes], initial[kPageBytes];
    ByteMask filled[kCellsInPage], written[kCellsInPage], unread[kCellsInPage];
  };

  // Other clusters may be running, so the real memory must not change.
  char* in_private(uint64_t place, const char* real, uint32_t size, Use use) {
    if (place % kPageBytes + size > kPageBytes) throw Unknown("an access across two pages");
    Page& page = copies_.at(place);
    char* const own = page.bytes + place % kPageBytes;
    for_each_cell(place, size, [&](uint64_t start, int64_t offset, ByteMask mask) {
      const uint32_t index = cell_in_page(start);
      if (const ByteMask missing = mask & ~page.filled[index]) {
        copy_bytes(own + offset, real + offset, missing);
        conflicts_.undo(start, own + offset, missing);
        page.filled[index] |= missing;
      }
      if (is_write(use)) {
        copy_bytes(page.initial + index * kCellBytes, own + offset, mask & ~page.written[index]);
        page.written[index] |= mask;
        page.unread[index] |= mask;
      }
      if (!is_write(use) && use != Use::kPeek) page.unread[index] &= ~mask;
    });
    return own;
  }

  char* with_other_values(uint64_t place, char* bytes, uint32_t size, Use use) {
    char* changed = nullptr;
    for_each_cell(place, size, [&](uint64_t start, int64_t offset, ByteMask mask) {
      const Read read = {start, actor().instruction, actor().agent, now()};
      // A loop that waits for a flag must see it at last.
      if (use == Use::kVolatileRead && polls_.note(read, acts())) return;
      for (auto [at, end] = conflicts_.doubts().equal_range(read); at != end; ++at) {
        const Doubt& doubt = at->second;
        if (!is_tried_[doubt.cause] || !(doubt.mask & mask)) continue;
        if (!changed) changed = changed_.emplace_back(bytes, size).data();
        copy_bytes(changed + offset, (gives_zeros_ ? Bytes{} : doubt.other).data(),
                   doubt.mask & mask);
      }
    });
    return changed ? changed : bytes;
  }

  const Conflicts& conflicts_;
  const bool gives_zeros_;
  std::vector<bool> is_tried_;
  std::unordered_set<const Instruction*> doubted_;
  std::pair<const Instruction*, bool> recent_ = {};  // With whether it is in doubt.
  Polls polls_;
  std::pmr::monotonic_buffer_resource arena_;
  Pages<Page> copies_{arena_};
  std::pmr::deque<std::pmr::string> changed_{
      &arena_};  // A cp.async reads its source only when it lands.
};

// These causes are tried at once.
struct Trial {
  std::vector<uint32_t> causes;
  bool gives_zeros = false;
};

std::vector<Trial> trials_of(const Conflicts& conflicts) {
  std::map<Ending, std::set<uint32_t>> by_kind;
  for (const auto& [read, doubt] : conflicts.doubts()) {
    by_kind[conflicts.causes()[doubt.cause].kind].insert(doubt.cause);
  }
  std::vector<Trial> trials;
  for (const auto& [kind, causes] : by_kind) {
    trials.push_back({{causes.begin(), causes.end()}});
    Trial of_flags = {{}, true};
    for (uint32_t cause : causes) {
      if (kind == Ending::kRace) {  // Two races can undo one another, so they go alone too.
        if (causes.size() > 1 && trials.size() <= kMostAlone) trials.push_back({{cause}});
      } else if (conflicts.causes()[cause].first.instruction->flow != Flow::kCollective) {
        of_flags.causes.push_back(cause);  // It is no matrix, so it may be a flag. Garbage is true.
      }
    }
    if (!of_flags.causes.empty()) trials.push_back(of_flags);
  }
  return trials;
}

std::string describe(const Cluster& cluster, const Access& access) {
  return cluster.quote(*access.instruction) + " in " + cluster.describe_warp(access.warp);
}

Finding finding_of(const Cluster& cluster, const Cause& cause) {
  const std::string space = cause.is_shared ? "shared" : "global";
  if (cause.kind != Ending::kRace) {
    return {cause.kind, "what it stores depends on " + space +
                            " memory that nothing wrote, read by " +
                            describe(cluster, cause.first)};
  }
  // The write comes first, so that the words are the same whichever ran first.
  const bool is_reversed = !is_write(cause.first.use);
  const Access& write = is_reversed ? cause.second : cause.first;
  const Access& other = is_reversed ? cause.first : cause.second;
  return {cause.kind, "a race in " + space +
                          " memory changes what it stores: nothing orders the write " +
                          describe(cluster, write) + " and the " +
                          (is_write(other.use) ? "write " : "read ") + describe(cluster, other)};
}

}  // namespace

std::optional<Finding> judge(const Cluster& cluster, Conflicts& conflicts, const Fault* fault,
                             const std::function<void(Watch&)>& rerun) {
  conflicts.conclude();
  bool gives_zeros = false;
  // A run that faults or hangs gives the fault's words.
  using Outcome = std::variant<Output, std::string>;
  const auto output_with = [&](Causes causes) -> Outcome {
    const auto replay = std::make_unique<Replay>(cluster.warps(), conflicts, causes, gives_zeros);
    try {
      rerun(*replay);
    } catch (const Fault& met) {
      return met.what();
    }
    return replay->output();
  };
  try {
    std::optional<Outcome> expected;
    bool is_replayed = false;
    const auto is_harmful = [&](Causes causes) {
      if (!expected) expected = fault ? Outcome(fault->what()) : conflicts.output();
      const Outcome outcome = output_with(causes);
      // Other clusters may have changed its input since, so a difference must be one of two
      // replays.
      if (outcome != *expected && !std::exchange(is_replayed, true)) expected = output_with({});
      return outcome != *expected && expected->index() == (fault != nullptr);
    };
    for (const auto& trial : trials_of(conflicts)) {
      Causes suspects = trial.causes;
      gives_zeros = trial.gives_zeros;
      if (!is_harmful(suspects)) continue;
      while (suspects.size() > 1) {
        const Causes earlier = suspects.first(suspects.size() / 2);
        suspects = is_harmful(earlier) ? earlier : suspects.subspan(earlier.size());
      }
      return finding_of(cluster, conflicts.causes()[suspects[0]]);
    }
  } catch (const Unknown&) {
    // The other values lead where we cannot follow, so nothing is shown.
  }
  return std::nullopt;
}

}  // namespace ptx
