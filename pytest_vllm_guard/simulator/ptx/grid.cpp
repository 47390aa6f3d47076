#include "grid.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>

#include "errors.h"
#include "scheduler.h"

namespace ptx {
namespace {

// Each block that waits keeps its registers. Only a cooperative launch may have more of them.
constexpr size_t kMostWaiting = 256;

// Later blocks often have less to do than the first so many.
constexpr uint64_t kSample = 8;
constexpr double kMargin = 4;

// A thread costs more to start than fewer steps take.
constexpr uint64_t kStepsForAThread = 1 << 16;

// A block that waits for another is set aside. Each pass gives those a turn, and starts new ones.
class Grid {
 public:
  Grid(const Program& program, const Job& job)
      : program_(program), job_(job), blocks_(uint64_t{job.grid[0]} * job.grid[1] * job.grid[2]) {}

  void run() {
    const std::atomic_ref forecast(program_.steps_of_a_block);
    threads_ = std::min<double>(job_.threads, 1 + double(forecast) * blocks_ / kStepsForAThread);
    uint64_t fruitless_steps = 0, all_steps = 0;
    do {
      resuming_ = std::exchange(waiting_, {});
      has_advanced_ = false;
      steps_ = 0;
      pass();
      all_steps += steps_;
      fruitless_steps = has_advanced_ ? 0 : fruitless_steps + steps_;
      if (fruitless_steps > job_.most_steps) give_up();
    } while (!waiting_.empty() || started_ < blocks_);
    forecast = all_steps / std::max<uint64_t>(blocks_, 1);
  }

 private:
  using Block = std::unique_ptr<Scheduler>;

  void pass() {
    const uint64_t threads = std::min<uint64_t>(threads_, resuming_.size() + blocks_ - started_);
    std::vector<std::thread> helpers;
    try {
      while (helpers.size() + 1 < threads) helpers.emplace_back([this] { work(); });
    } catch (const std::system_error&) {
      // Fewer threads do the same work.
    }
    work();
    for (std::thread& helper : helpers) helper.join();
    if (!failures_.empty()) std::rethrow_exception(failures_.begin()->second);
  }

  void work() {
    Block block;
    uint64_t number = 0;
    try {
      while (take_next(block, number)) {
        const uint64_t before = block->steps();
        const bool has_ended = block->resume();
        const std::lock_guard held(mutex_);
        steps_ += block->steps() - before;
        has_advanced_ |= block->has_signalled() || has_ended;
        if (job_.steps_left) spend(block->steps() - before, has_ended);
        if (!has_ended) waiting_.emplace(number, std::move(block));
      }
    } catch (...) {
      const std::lock_guard held(mutex_);
      failures_.emplace(number, std::current_exception());
    }
  }

  // The first blocks foretell the rest, so a launch that is far too long ends at once.
  void spend(uint64_t steps, bool has_ended) {
    *job_.steps_left -= steps;
    spent_ += steps;
    ended_ += has_ended;
    const double to_come = ended_ < kSample ? 0 : spent_ / started_ * (blocks_ - started_);
    if (*job_.steps_left < to_come / kMargin) throw OverBudget();
  }

  // A new block takes over the storage of the one that has ended, if there is one.
  bool take_next(Block& block, uint64_t& number) {
    {
      const std::lock_guard held(mutex_);
      if (!failures_.empty()) return false;
      if (!resuming_.empty()) {
        auto first = resuming_.extract(resuming_.begin());
        number = first.key();
        block = std::move(first.mapped());
        return true;
      }
      const bool has_room = job_.is_cooperative || waiting_.size() < kMostWaiting;
      if (started_ == blocks_ || !has_room) return false;
      number = started_++;
    }
    // Many blocks may wait at once, and touching all their registers would take seconds.
    if (!block) block = std::make_unique<Scheduler>(program_, job_, number < threads_);
    block->start(number);
    return true;
  }

  [[noreturn]] void give_up() const {
    // A GPU may hold more blocks at once, and the awaited one may be among those.
    if (started_ < blocks_) throw Unknown("a loop that may wait for a block that has not started");
    throw waiting_.begin()->second->deadlock();
  }

  const Program& program_;
  const Job& job_;
  const uint64_t blocks_;
  std::mutex mutex_;
  std::map<uint64_t, Block> resuming_, waiting_;
  std::map<uint64_t, std::exception_ptr> failures_;
  uint64_t threads_ = 1, started_ = 0, ended_ = 0, steps_ = 0;
  double spent_ = 0;
  bool has_advanced_ = false;
};

}  // namespace

void run_grid(const Program& program, Job job) {
  alignas(8) char workspace[8] = {};
  std::vector<char> data = program.data;
  std::vector<Region> regions(job.regions, job.regions + job.region_count);
  if (!data.empty()) regions.push_back({kModuleData, data.size(), data.data()});
  if (job.is_cooperative) regions.push_back({kGridWorkspace, sizeof workspace, workspace});
  job.regions = regions.data();
  job.region_count = regions.size();
  Grid(program, job).run();
  if (data != program.data) throw Unknown("a write to a variable of the module");
}

}  // namespace ptx
