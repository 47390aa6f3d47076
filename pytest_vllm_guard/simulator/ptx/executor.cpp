// The PTX executor's entry points. Each kernel is decoded once.
#include "executor.h"

#include <map>
#include <mutex>

#include "errors.h"
#include "grid.h"

namespace ptx {
namespace {

thread_local std::string reason;

const Program& program_for(const char* module, const char* kernel) {
  static std::mutex mutex;
  static auto* programs = new std::map<std::pair<const char*, std::string>, Program>;
  const std::lock_guard held(mutex);
  const std::pair<const char*, std::string> key(module, kernel);
  auto found = programs->find(key);
  if (found == programs->end()) found = programs->emplace(key, decode(parse(module, kernel))).first;
  return found->second;
}

}  // namespace
}  // namespace ptx

#pragma GCC visibility push(default)
extern "C" {

ptx::Ending guard_execute(const ptx::Job* job, const char** why) {
  try {
    const auto finding = ptx::run_grid(ptx::program_for(job->module, job->kernel), *job);
    if (finding) throw *finding;
    return ptx::Ending::kFinished;
  } catch (const ptx::Finding& finding) {
    *why = (ptx::reason = finding.why).c_str();
    return finding.kind;
  } catch (const std::exception& error) {
    *why = (ptx::reason = error.what()).c_str();
    if (dynamic_cast<const ptx::OverBudget*>(&error)) return ptx::Ending::kOverBudget;
    return dynamic_cast<const ptx::Fault*>(&error) ? ptx::Ending::kFault : ptx::Ending::kUnknown;
  }
}

// Returns a line for each of the kernel's instructions that is not known, reached or not.
const char* guard_list_unknown(const char* module, const char* kernel) {
  ptx::reason.clear();
  try {
    for (const auto& each : ptx::program_for(module, kernel).unknowns) ptx::reason += each + "\n";
  } catch (const std::exception& error) {
    ptx::reason = error.what();
  }
  return ptx::reason.c_str();
}
}
#pragma GCC visibility pop
