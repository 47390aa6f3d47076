#include "conflicts.h"

namespace ptx {
namespace {

// What is unwritten reads as NaN, which a maximum drops. This is large and finite in every format.
constexpr Bytes kGarbage = [] {
  Bytes bytes;
  bytes.fill(0x47);
  return bytes;
}();

constexpr size_t kMostDoubts = 1 << 20;

Read read_at(uint64_t place, const Access& access) {
  return {place, access.instruction, access.agent, access.time};
}

}  // namespace

char* Conflicts::visit(uint64_t place, char* bytes, uint32_t size, Use use) {
  if (!overwrites_.empty() && overwritten_in_ != acts()) settle_overwrites();
  Access access = {actor().instruction,    now(), uint16_t(actor().agent),
                   uint16_t(actor().warp), 0,     use};
  for_each_cell(place, size, [&](uint64_t start, int64_t offset, ByteMask mask) {
    access.mask = mask;
    if (!is_write(use) && !is_shared(start))
      look_for_unwritten_words(start, bytes + offset, access);
    if (use == Use::kPeek) return;
    Cell& cell = cells_.at(start)[cell_in_page(start)];
    cell.bytes = bytes + offset;
    is_write(use) ? write(start, cell, access) : read(start, cell, access);
    remember(cell, access);
  });
  return bytes;
}

// A unit's own work is in order, except for the copies that end within a warp's wait.
bool Conflicts::races(const Access& earlier, const Access& access) const {
  if (!(earlier.mask & access.mask) || (is_ordered(earlier.use) && is_ordered(access.use)))
    return false;
  if (earlier.agent == access.agent && earlier.agent != earlier.warp) return false;
  return !has_seen(earlier.agent, earlier.time);
}

void Conflicts::read(uint64_t place, Cell& cell, const Access& access) {
  const Read read = read_at(place, access);
  cell.unread &= ~access.mask;
  if (const ByteMask mask = access.mask & ~cell.written; mask && is_shared(place)) {
    doubt(read, cause_of(Ending::kUnwrittenShared, access, access, place), mask, cell.bytes,
          kGarbage.data());
  }
  if (is_ordered(access.use)) return;
  if (access.use == Use::kVolatileRead) polls_.note(read, acts());
  if (const ByteMask mask = access.mask & cell.contested) {
    doubt(read, cell.contest, mask, cell.bytes, cell.before.data());
  }
  for (const Access& earlier : cell.accesses) {
    if (!is_write(earlier.use) || !races(earlier, access)) continue;
    doubt(read, cause_of(Ending::kRace, earlier, access, place), earlier.mask & access.mask,
          cell.bytes, cell.before.data());
  }
}

void Conflicts::write(uint64_t place, Cell& cell, const Access& access) {
  if (!is_ordered(access.use)) cell.contested &= ~access.mask;
  for (const Access& earlier : cell.accesses) {
    if (earlier.use == Use::kOrderedRead || !races(earlier, access)) continue;
    const uint32_t cause = cause_of(Ending::kRace, earlier, access, place);
    const ByteMask mask = earlier.mask & access.mask;
    if (is_write(earlier.use)) {
      cell.contested |= mask;
      cell.contest = cause;
    } else {
      overwrites_.push_back({read_at(place, earlier), cause, mask, &cell});
      overwritten_in_ = acts();
    }
  }
  copy_bytes(cell.before.data(), cell.bytes, access.mask);
  if (!is_shared(place)) {
    copy_bytes(cell.initial.data(), cell.bytes, access.mask & ~cell.written);
    cell.unread |= access.mask;
  }
  // A sum that starts from garbage is garbage.
  if (!is_shared(place) || access.use != Use::kModify) cell.written |= access.mask;
}

// An access stands for the earlier ones that could race with nothing that it does not race with.
void Conflicts::remember(Cell& cell, const Access& access) {
  Access merged = access;
  Access* first = cell.accesses.data();
  size_t count = 0;
  for (Access earlier : cell.accesses) {
    const bool is_own = earlier.agent == access.agent;
    if (is_own && earlier.time == access.time && earlier.instruction == access.instruction) {
      merged.mask |= earlier.mask;
      continue;
    }
    const bool is_before = is_own || has_seen(earlier.agent, earlier.time);
    if (access.use == Use::kWrite || (earlier.use == access.use && is_before))
      earlier.mask &= ~access.mask;
    if (earlier.mask) first[count++] = earlier;
  }
  if (count == cell.room) {
    cell.room = 2 * cell.room + 2;
    first = std::pmr::polymorphic_allocator<Access>(&arena_).allocate(cell.room);
    std::copy_n(cell.accesses.data(), count, first);
  }
  first[count] = merged;
  cell.accesses = {first, count + 1};
}

void Conflicts::look_for_unwritten_words(uint64_t place, const char* bytes, const Access& access) {
  ByteMask mask = 0;
  for (uint32_t at = 0; at < kCellBytes; at += sizeof kUnwritten) {
    const ByteMask part = access.mask & 0xf << at;
    if (part && !std::memcmp(bytes + at, &kUnwritten, sizeof kUnwritten)) mask |= part;
  }
  if (!mask) return;
  doubt(read_at(place, access), cause_of(Ending::kUnwrittenGlobal, access, access, place), mask,
        bytes, kGarbage.data());
}

void Conflicts::settle_overwrites() {
  for (const auto& [read, cause, mask, cell] : overwrites_) {
    doubt(read, cause, mask, cell->before.data(), cell->bytes);
  }
  overwrites_.clear();
}

void Conflicts::conclude() {
  settle_overwrites();
  // A flag that came early, without what it announces, would show a run that cannot happen.
  std::erase_if(doubts_, [&](const auto& each) {
    return polls_.was_repeated(each.first) && causes_[each.second.cause].kind == Ending::kRace;
  });
}

uint32_t Conflicts::cause_of(Ending kind, const Access& first, const Access& second,
                             uint64_t place) {
  const auto [entry, is_new] =
      cause_numbers_.try_emplace({kind, first.instruction, second.instruction}, causes_.size());
  if (is_new) causes_.push_back({kind, first, second, is_shared(place)});
  return entry->second;
}

void Conflicts::doubt(const Read& read, uint32_t cause, ByteMask mask, const char* had,
                      const char* other) {
  Doubt fresh = {cause, mask, {}};
  Bytes own = {};
  copy_bytes(fresh.other.data(), other, mask);
  copy_bytes(own.data(), had, mask);
  if (own == fresh.other) return;
  for (auto [at, end] = doubts_.equal_range(read); at != end; ++at) {
    if (at->second.cause != cause) continue;
    copy_bytes(at->second.other.data(), other, mask);
    at->second.mask |= mask;
    return;
  }
  if (doubts_.size() < kMostDoubts) doubts_.emplace(read, fresh);
}

Output Conflicts::output() const {
  Output output;
  cells_.for_each_cell([&](uint64_t place, const Page& page, uint32_t index) {
    const Cell& cell = page[index];
    if (!is_shared(place))
      output.add(place, cell.initial.data(), cell.bytes, cell.written, cell.unread);
  });
  return output;
}

void Conflicts::undo(uint64_t place, char* bytes, ByteMask mask) const {
  if (const Page* page = cells_.find(place)) {
    const Cell& cell = (*page)[cell_in_page(place)];
    copy_bytes(bytes, cell.initial.data(), cell.written & mask);
  }
}

}  // namespace ptx
