// The memory that a kernel may touch.
#pragma once

#include <vector>

#include "../../ptx/executor.h"

namespace guard {

std::vector<ptx::Region> allocated_regions();

}  // namespace guard
