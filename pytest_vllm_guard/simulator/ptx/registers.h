// Gives PTX's unbounded registers few enough planes to stay in the CPU's cache.
#pragma once

#include <vector>

#include "program.h"

namespace ptx {

struct Mention {
  uint32_t number;  // Of a register. The special planes are the first.
  uint32_t instruction;
  bool is_wide;
  bool replaces;  // It is written, in every lane that comes by.
};

struct Placement {
  std::vector<uint32_t> plane_of;  // By the register's number.
  uint32_t planes;
};

// Registers that live and die within one straight run of code take turns in the same planes.
// `starts_run` marks each instruction that follows a branch or is the target of one.
Placement place_registers(const std::vector<Mention>& mentions, const std::vector<bool>& starts_run,
                          uint32_t register_count);

}  // namespace ptx
