// Splits one kernel's PTX into declarations and statements. It knows no instruction.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string_view>
#include <vector>

namespace ptx {

using Text = std::string_view;

struct Variable {
  Text name;
  uint32_t size, alignment;
};

// `%r<9>` declares nine registers, and `p` one.
struct RegisterFamily {
  uint32_t first, count;
  int bits;
};

// Constant bytes that a module defines: a table, or the text of an assertion.
struct Data {
  Text name;
  std::vector<char> bytes;
};

struct Statement {
  Text text;
  int scope;
};

struct KernelText {
  // Braces, as around inline assembly, scope registers and labels. Scope 0 is the kernel's.
  template <typename Value>
  using Scoped = std::map<std::pair<int, Text>, Value>;

  std::vector<Variable> parameters, shared, dynamic_shared, local;
  std::vector<int> parent_scope;
  Scoped<RegisterFamily> registers;
  Scoped<uint32_t> labels;
  Scoped<std::vector<Text>> tables_of_labels;
  // Each call is replaced by its function's body. Its arguments are these variables of `local`.
  Scoped<uint32_t> call_parameters;
  std::vector<Data> data;
  std::array<uint32_t, 3> cluster = {};
  uint32_t register_count = 0;
  std::vector<Statement> statements;

  template <typename Value>
  const Value* find(const Scoped<Value>& names, int scope, Text name) const {
    for (; scope >= 0; scope = parent_scope[scope]) {
      if (auto found = names.find({scope, name}); found != names.end()) return &found->second;
    }
    return nullptr;
  }
};

// In a function's body, this label follows the last statement.
constexpr Text kReturnLabel = "$return";

KernelText parse(Text module, Text kernel);

Text trim(Text text);

// At each of the separators that is outside brackets and braces. Empty parts are dropped.
std::vector<Text> split(Text text, Text separators);

// Of a type such as `u32`, `f16x2` or `pred`. 0 for any other word.
int bits_of(Text type);

// An integer, or the bits of a float as in `0f3F800000`.
uint64_t parse_number(Text text);

}  // namespace ptx
