// Tells a harmful race from a benign one. The cluster runs again on a private copy of memory, with
// the other value for each read that is in doubt. Only if its output changes is there a finding.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "cluster.h"
#include "conflicts.h"

namespace ptx {

struct Finding {
  Ending kind;
  std::string why;
};

// `cluster` has ended under the watch of `conflicts`, with `fault` unless that is null. `rerun`
// runs it anew under another watch.
std::optional<Finding> judge(const Cluster& cluster, Conflicts& conflicts, const Fault* fault,
                             const std::function<void(Watch&)>& rerun);

}  // namespace ptx
