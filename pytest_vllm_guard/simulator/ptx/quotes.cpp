// Names an instruction in a report.
#include <algorithm>

#include "program.h"

namespace ptx {
namespace {

constexpr size_t kLongestQuote = 100;

Text line_from(Text module, size_t start) {
  return module.substr(start, module.find('\n', start) - start);
}

// Triton's PTX says where each instruction came from, and nvcc's does so with -lineinfo.
std::string source_of(Text module, Text statement) {
  const size_t position = statement.data() - module.data();
  if (position >= module.size()) return "";
  const size_t mark = module.rfind("\t.loc\t", position);
  if (mark == Text::npos || mark < module.rfind(".entry ", position)) return "";
  const auto words = split(line_from(module, mark), " \t,");
  const size_t file = module.find("\t.file\t" + std::string(words.at(1)) + " ");
  if (file == Text::npos || words.at(2) == "0") return "";
  const Text path = split(line_from(module, file), "\"").at(1);
  return " (" + std::string(path.substr(path.rfind('/') + 1)) + ":" + std::string(words[2]) + ")";
}

}  // namespace

std::string quote(const Program& program, Text module, const Instruction& instruction) {
  const Text statement = program.texts[&instruction - program.instructions.data()];
  std::string text;
  for (Text word : split(statement, " \t\n")) (text += word) += ' ';
  return "`" + text.substr(0, std::min(text.size() - 1, kLongestQuote)) + "`" +
         source_of(module, statement);
}

}  // namespace ptx
