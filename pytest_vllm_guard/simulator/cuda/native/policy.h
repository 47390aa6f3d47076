// The fields of simulator/policy.py that the stand-in depends on. That file explains them.
#pragma once

#include <cstdlib>
#include <string>

namespace guard {

inline bool policy_has(const std::string& field, const std::string& value) {
  const char* json = std::getenv("GUARD_SIMULATED_POLICY");
  return json && std::string(json).find('"' + field + "\": \"" + value + '"') != std::string::npos;
}

struct Policy {
  bool computes_only_steering = policy_has("compute", "steering");
  bool launches_torch = policy_has("torch_kernels", "launched");
  bool caches_memory = policy_has("allocator", "caching") || policy_has("allocator", "bounded");
  bool logs_launches = !policy_has("launches", "tallied");
  bool replays_graphs = policy_has("graphs", "replayed");
  bool captures_graphs = replays_graphs || policy_has("graphs", "counted");
  bool outlives_unfinished_kernels = policy_has("unfinished_kernel", "stops_itself");
  bool has_absent_ranks = policy_has("ranks", "absent");
  bool has_real_ranks = policy_has("ranks", "real");
  bool has_ranks = has_absent_ranks || has_real_ranks;
  bool has_unmeasured_timers = policy_has("timers", "unmeasured");
  bool has_tied_timers = policy_has("timers", "tied");
};

inline const Policy& policy() {
  static const Policy read;
  return read;
}

}  // namespace guard
