// The ways in which a kernel can end early.
#pragma once

#include <stdexcept>

namespace ptx {

// The kernel did what would fault or hang a GPU.
struct Fault : std::runtime_error {
  using runtime_error::runtime_error;
  int warp = -1;  // Within its cluster, once the words name it.
};

// The kernel did what the executor does not model. It says nothing about the kernel.
struct Unknown : std::runtime_error {
  using runtime_error::runtime_error;
};

// The launch would take more steps than are left to it.
struct OverBudget : std::runtime_error {
  OverBudget() : runtime_error("") {}
};

}  // namespace ptx
