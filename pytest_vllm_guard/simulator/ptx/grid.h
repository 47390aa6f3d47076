// Runs a launch's blocks, which share nothing but global memory, on several threads.
#pragma once

#include "executor.h"
#include "program.h"

namespace ptx {

// Of several blocks that fail, the first is reported, however the threads were timed.
void run_grid(const Program& program, Job job);

}  // namespace ptx
