#include "streams.h"

#include <atomic>
#include <deque>
#include <map>
#include <random>
#include <set>
#include <utility>

#include "capture.h"
#include "log.h"

extern "C" bool guard_pause(bool pause);

namespace guard {
namespace {

// An allocator asks once and goes on. Whoever asks so often, with no new work, is waiting.
constexpr int kMostPolls = 256;

struct Queue;

// It is reached once a queue has done so many tasks.
struct Mark {
  Queue* queue = nullptr;
  uint64_t count = 0;
};

struct Task {
  Work work;
  Mark awaited;
};

struct Queue {
  std::deque<Task> tasks;
  uint64_t added = 0, done = 0;
};

struct Timing {
  std::map<cudaStream_t, Queue> queues;
  std::map<cudaEvent_t, Mark> records;
  std::set<cudaStream_t> blocking;
  std::mt19937_64 random;
  double haste = 0;       // With this chance, new work lets a stream catch up.
  double overtaking = 0;  // With this chance, a stream catches up before one that the host awaits.
  int polls = 0;
  uint64_t delayed = 0;
  std::recursive_mutex working;
};

Timing& timing() {
  static auto* state = new Timing;
  return *state;
}

std::atomic<bool> is_late = false;
thread_local bool is_working = false;

bool happens(double chance) { return (timing().random() >> 11) * 0x1p-53 < chance; }

bool is_reached(Mark mark) { return !mark.queue || mark.queue->done >= mark.count; }

Mark end_of(Queue& queue) { return {&queue, queue.added}; }

void append(Queue& queue, Task task) {
  queue.tasks.push_back(std::move(task));
  ++queue.added;
}

// Whatever is next added to it follows the streams that it implicitly waits for.
Queue& queue_of(cudaStream_t stream) {
  Queue& own = timing().queues[is_legacy(stream) ? nullptr : stream];
  for (auto& [other, queue] : timing().queues) {
    const bool waits = is_legacy(stream) ? is_blocking(other) : !other && is_blocking(stream);
    if (waits && !queue.tasks.empty()) append(own, {{}, end_of(queue)});
  }
  return own;
}

void work_until(Mark mark) {
  for (auto held = lock(); !is_reached(mark); ++mark.queue->done) {
    const Task task = std::move(mark.queue->tasks.front());
    mark.queue->tasks.pop_front();
    held.unlock();
    work_until(task.awaited);
    if (task.work) task.work();
    held.lock();
  }
}

// The host may be in the middle of a call whose own launches are passed over.
void reach(const std::vector<Mark>& marks) {
  if (marks.empty() || is_working) return;
  const std::lock_guard alone(timing().working);
  const bool was_muted = std::exchange(is_muted, false), was_paused = guard_pause(false);
  is_working = true;
  for (const Mark& mark : marks) work_until(mark);
  is_working = false;
  is_muted = was_muted;
  guard_pause(was_paused);
}

// Of the streams with work left, each is chosen with this chance, and they come in any order.
std::vector<Mark> some_ends(double chance) {
  auto held = lock();
  std::vector<Mark> ends;
  for (auto& [stream, queue] : timing().queues) {
    if (queue.tasks.empty() || !happens(chance)) continue;
    ends.insert(ends.begin() + timing().random() % (ends.size() + 1), end_of(queue));
  }
  return ends;
}

Mark mark_of(cudaStream_t stream) {
  auto held = lock();
  return end_of(queue_of(stream));
}

Mark mark_of(cudaEvent_t event) {
  auto held = lock();
  const auto found = timing().records.find(event);
  return found == timing().records.end() ? Mark{} : found->second;
}

// A stream that is left behind shows a missing wait for it. One that overtakes shows its own.
void await(Mark mark) {
  std::vector<Mark> marks = some_ends(timing().overtaking);
  marks.push_back(mark);
  reach(marks);
}

bool poll(Mark mark) {
  if (!is_reached(mark) && ++timing().polls > kMostPolls) await(mark);
  return is_reached(mark);
}

}  // namespace

void note_blocking(cudaStream_t stream) {
  auto held = lock();
  timing().blocking.insert(stream);
}

bool is_blocking(cudaStream_t stream) {
  auto held = lock();
  return timing().blocking.count(stream);
}

bool work_is_late() { return is_late && !is_working; }

void enqueue(cudaStream_t stream, Work work) {
  if (!work) return;
  if (!work_is_late()) return work();
  {
    auto held = lock();
    append(queue_of(stream), {std::move(work), {}});
    timing().polls = 0;
    ++timing().delayed;
  }
  reach(some_ends(timing().haste));
}

void await(cudaStream_t stream) {
  if (is_late) await(mark_of(stream));
}

void await(cudaEvent_t event) {
  if (is_late) await(mark_of(event));
}

void await_device() {
  if (is_late) reach(some_ends(1));
}

bool poll(cudaStream_t stream) { return !is_late || poll(mark_of(stream)); }

bool poll(cudaEvent_t event) { return !is_late || poll(mark_of(event)); }

void record(cudaEvent_t event, cudaStream_t stream) {
  auto held = lock();
  if (is_late) timing().records[event] = mark_of(stream);
}

void order_after(cudaEvent_t event, cudaStream_t stream) {
  auto held = lock();
  if (const Mark mark = mark_of(event); !is_reached(mark)) append(queue_of(stream), {{}, mark});
}

void forget_record(cudaEvent_t event) {
  auto held = lock();
  timing().records.erase(event);
}

}  // namespace guard

extern "C" {

// cuda/streams.py explains these.
void guard_delay_work(uint64_t seed) {
  using namespace guard;
  await_device();
  Timing& state = timing();
  state.random.seed(seed);
  constexpr double kHastes[] = {0, 0, 0, 0.005, 0.05}, kOvertakings[] = {0, 0.5, 1};
  state.haste = kHastes[state.random() % std::size(kHastes)];
  state.overtaking = kOvertakings[state.random() % std::size(kOvertakings)];
  is_late = seed;
}

bool guard_work_is_late() { return guard::work_is_late(); }

uint64_t guard_count_delayed() { return guard::timing().delayed; }

void guard_enqueue(cudaStream_t stream, void (*work)(int), int index) {
  guard::enqueue(stream, [=] { work(index); });
}

void guard_await(cudaStream_t stream) { guard::await(stream); }
}
