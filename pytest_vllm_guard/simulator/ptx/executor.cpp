// Runs a launch's blocks, which share nothing but global memory, on several threads.
#include "executor.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <system_error>
#include <thread>

#include "errors.h"
#include "scheduler.h"

namespace ptx {
namespace {

const Program& program_for(const Job& job) {
  static std::mutex mutex;
  static auto* programs = new std::map<std::pair<const char*, std::string>, Program>;
  const std::lock_guard held(mutex);
  const std::pair<const char*, std::string> key(job.module, job.kernel);
  auto found = programs->find(key);
  if (found == programs->end()) {
    found = programs->emplace(key, decode(parse(job.module, job.kernel))).first;
  }
  return found->second;
}

// Of several blocks that fail, the first is reported, however the threads were timed.
void run_blocks(const Program& program, const Job& job) {
  const uint64_t blocks = uint64_t{job.grid[0]} * job.grid[1] * job.grid[2];
  std::atomic<uint64_t> next = 0;
  std::mutex mutex;
  std::map<uint64_t, std::exception_ptr> failures;
  const auto work = [&] {
    uint64_t block = 0;
    try {
      Scheduler scheduler(program, job);
      while ((block = next++) < blocks) scheduler.run_block(block);
    } catch (...) {
      next = blocks;
      const std::lock_guard held(mutex);
      failures.emplace(block, std::current_exception());
    }
  };
  std::vector<std::thread> helpers;
  try {
    while (helpers.size() + 1 < std::min<uint64_t>(job.threads, blocks)) helpers.emplace_back(work);
  } catch (const std::system_error&) {
    // Fewer threads do the same work.
  }
  work();
  for (std::thread& helper : helpers) helper.join();
  if (!failures.empty()) std::rethrow_exception(failures.begin()->second);
}

}  // namespace
}  // namespace ptx

extern "C" __attribute__((visibility("default"))) ptx::Ending guard_execute(const ptx::Job* job,
                                                                            const char** why) {
  thread_local std::string text;
  try {
    ptx::run_blocks(ptx::program_for(*job), *job);
    return ptx::Ending::kFinished;
  } catch (const std::exception& error) {
    text = error.what();
    *why = text.c_str();
    return dynamic_cast<const ptx::Fault*>(&error) ? ptx::Ending::kFault : ptx::Ending::kUnknown;
  }
}
