// Runs a launch's clusters, which share nothing but global memory, on several threads.
#pragma once

#include "executor.h"
#include "program.h"
#include "verdicts.h"

namespace ptx {

// Of several clusters that fail, the first to start is reported, however the threads were timed.
// A finding that ended the launch is thrown.
std::optional<Finding> run_grid(const Program& program, Job job);

}  // namespace ptx
