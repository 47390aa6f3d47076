#include "grid.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>

#include "cluster.h"
#include "errors.h"

namespace ptx {
namespace {

// Each cluster that waits keeps its registers. Only a cooperative launch may have more of them.
constexpr size_t kMostWaiting = 256;

// Later clusters often have less to do than the first so many.
constexpr uint64_t kSample = 8;
constexpr double kMargin = 4;

// A thread costs more to start than fewer steps take.
constexpr uint64_t kStepsForAThread = 1 << 16;

// The seed orders clusters within waves of this many. Kernels count on the waves' order.
constexpr uint64_t kWave = 64;

// A cluster may take over so many others, which tries its loop and leaves work for other threads.
constexpr size_t kMostTakenOver = 2;

// A cluster that waits for another is set aside. Each pass gives those a turn, and starts new ones.
// A cluster's turn is its place in the order of starts.
class Grid {
 public:
  Grid(const Program& program, const Job& job)
      : program_(program), job_(job), clusters_(volume(job.grid) / volume(job.cluster)) {}

  std::optional<Finding> run() {
    const std::atomic_ref forecast(program_.steps_of_a_block);
    threads_ = std::min<double>(job_.threads, 1 + double(forecast) * clusters_ / kStepsForAThread);
    uint64_t fruitless_steps = 0, all_steps = 0;
    do {
      resuming_ = std::exchange(waiting_, {});
      has_advanced_ = false;
      steps_ = 0;
      pass();
      all_steps += steps_;
      fruitless_steps = has_advanced_ ? 0 : fruitless_steps + steps_;
      if (fruitless_steps > job_.most_steps) give_up();
    } while (!waiting_.empty() || started_ < clusters_);
    forecast = all_steps / std::max<uint64_t>(clusters_, 1);
    return finding_;
  }

 private:
  struct Running {
    std::unique_ptr<Conflicts> conflicts;  // Null, unless it is watched.
    std::unique_ptr<Cluster> cluster;
    std::vector<std::optional<uint64_t>> taken_over;
  };
  using Slot = std::unique_ptr<Running>;

  void pass() {
    const uint64_t threads = std::min<uint64_t>(threads_, resuming_.size() + clusters_ - started_);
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
    Slot running;
    uint64_t turn = 0;
    try {
      while (take_next(running, turn)) {
        Cluster& cluster = *running->cluster;
        const uint64_t before = cluster.steps();
        const bool has_ended =
            running->conflicts ? resume_watched(*running, turn) : cluster.resume();
        const std::lock_guard held(mutex_);
        steps_ += cluster.steps() - before;
        has_advanced_ |= cluster.has_signalled() || has_ended;
        if (job_.steps_left) spend(cluster.steps() - before, has_ended);
        if (!has_ended) waiting_.emplace(turn, std::move(running));
      }
    } catch (...) {
      const std::lock_guard held(mutex_);
      failures_.emplace(turn, std::current_exception());
    }
  }

  // A race may be the cause of a fault, and is then reported in its place.
  bool resume_watched(Running& running, uint64_t turn) {
    try {
      if (!running.cluster->resume()) return false;
    } catch (const Fault& fault) {
      running.cluster->go_on_after(fault);
      auto cause = examine(running, turn, &fault);
      if (!cause) throw;
      if (cause->kind == Ending::kUnwrittenGlobal) throw Fault(fault.what() + ("; " + cause->why));
      cause->why += std::string("; here it led to this: ") + fault.what();
      throw *cause;
    }
    const auto finding = examine(running, turn, nullptr);
    const std::lock_guard held(mutex_);
    if (finding &&
        (!finding_ || std::pair(finding->kind, turn) < std::pair(finding_->kind, found_in_))) {
      finding_ = finding;
      found_in_ = turn;
    }
    return true;
  }

  std::optional<Finding> examine(Running& running, uint64_t turn, const Fault* fault) const {
    Job job = job_;
    job.most_steps = std::min(job.most_steps, 4 * running.cluster->steps() + kStepsForAThread);
    return judge(*running.cluster, *running.conflicts, fault, [&](Watch& watch) {
      Cluster again(program_, job, true, &watch);
      again.take_over = [&running, asked = size_t{0}]() mutable {
        return asked < running.taken_over.size() ? running.taken_over[asked++] : std::nullopt;
      };
      again.start(number_in(turn));
      while (!again.resume()) continue;
    });
  }

  uint64_t number_in(uint64_t turn) const {
    if (!job_.seed) return turn;
    const uint64_t first = turn / kWave * kWave, size = std::min(kWave, clusters_ - first);
    const uint64_t chance = scrambled(job_.seed, first), place = turn - first;
    return first + (chance / 2 + (chance % 2 ? size - 1 - place : place)) % size;
  }

  // Cluster 0 often has the most to do, and the last one has an edge. After one race, the others
  // would only repeat it.
  bool is_watched(uint64_t turn) const {
    if (!job_.watched || (finding_ && finding_->kind == Ending::kRace)) return false;
    return turn % ((clusters_ - 1) / job_.watched + 1) == 0 || number_in(turn) == 0 ||
           (job_.watched > 1 && number_in(turn) == clusters_ - 1);
  }

  // The first clusters foretell the rest, so a launch that is far too long ends at once.
  void spend(uint64_t steps, bool has_ended) {
    *job_.steps_left -= steps;
    spent_ += steps;
    ended_ += has_ended;
    const double to_come = ended_ < kSample ? 0 : spent_ / started_ * (clusters_ - started_);
    if (*job_.steps_left < to_come / kMargin) throw OverBudget();
  }

  // A new cluster gets the storage of the one that has ended, if there is one.
  bool take_next(Slot& running, uint64_t& turn) {
    bool watches;
    {
      const std::lock_guard held(mutex_);
      if (!failures_.empty()) return false;
      if (!resuming_.empty()) {
        auto first = resuming_.extract(resuming_.begin());
        turn = first.key();
        running = std::move(first.mapped());
        return true;
      }
      const bool has_room = job_.is_cooperative || waiting_.size() < kMostWaiting;
      if (started_ == clusters_ || !has_room) return false;
      turn = started_++;
      watches = is_watched(turn);
    }
    if (!running || watches || running->conflicts) running = make_slot(turn, watches);
    running->taken_over.clear();
    running->cluster->start(number_in(turn));
    return true;
  }

  Slot make_slot(uint64_t turn, bool watches) {
    Slot running = std::make_unique<Running>();
    if (watches)
      running->conflicts = std::make_unique<Conflicts>(volume(job_.cluster) * warps_in_block(job_));
    // Many clusters may wait at once, and touching all their registers would take seconds.
    running->cluster = std::make_unique<Cluster>(program_, job_, watches || turn < threads_,
                                                 running->conflicts.get());
    running->cluster->take_over = [this, &taken = running->taken_over] {
      const std::lock_guard held(mutex_);
      const bool gets_one = taken.size() < kMostTakenOver && started_ < clusters_;
      return taken.emplace_back(gets_one ? std::optional(number_in(started_++)) : std::nullopt);
    };
    return running;
  }

  [[noreturn]] void give_up() const {
    // A GPU may hold more blocks at once, and the awaited one may be among those.
    if (started_ < clusters_)
      throw Unknown("a loop that may wait for a block that has not started");
    throw waiting_.begin()->second->cluster->deadlock();
  }

  const Program& program_;
  const Job& job_;
  const uint64_t clusters_;
  std::mutex mutex_;
  std::map<uint64_t, Slot> resuming_, waiting_;
  std::map<uint64_t, std::exception_ptr> failures_;
  std::optional<Finding> finding_;
  uint64_t found_in_ = 0, threads_ = 1, started_ = 0, ended_ = 0, steps_ = 0;
  double spent_ = 0;
  bool has_advanced_ = false;
};

}  // namespace

std::optional<Finding> run_grid(const Program& program, Job job) {
  for (int axis = 0; axis < 3; ++axis) {
    if (program.cluster[axis]) job.cluster[axis] = program.cluster[axis];
    if (job.grid[axis] % job.cluster[axis]) throw Fault("its grid is no multiple of its cluster");
  }
  alignas(8) char workspace[8] = {};
  std::vector<char> data = program.data;
  std::vector<Region> regions(job.regions, job.regions + job.region_count);
  if (!data.empty()) regions.push_back({kModuleData, data.size(), data.data()});
  if (job.is_cooperative) regions.push_back({kGridWorkspace, sizeof workspace, workspace});
  job.regions = regions.data();
  job.region_count = regions.size();
  const auto finding = Grid(program, job).run();
  if (data != program.data) throw Unknown("a write to a variable of the module");
  return finding;
}

}  // namespace ptx
