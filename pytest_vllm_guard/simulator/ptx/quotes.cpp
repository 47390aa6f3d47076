// Names an instruction in a report.
#include <algorithm>
#include <cctype>

#include "program.h"

namespace ptx {
namespace {

constexpr size_t kLongestQuote = 100;

Text line_from(Text module, size_t start) {
  return module.substr(start, module.find('\n', start) - start);
}

bool is_file(Text line, Text number) {
  const auto words = split(line, " \t");
  return words.size() > 2 && words[1] == number;
}

// Triton's PTX says where each instruction came from, and nvcc's does so with -lineinfo.
std::string source_of(Text module, Text statement) {
  const size_t position = statement.data() - module.data();
  if (position >= module.size()) return "";
  size_t mark = position;
  do {
    mark = module.rfind(".loc", mark - 1);
  } while (mark != Text::npos && mark && !std::isspace(module[mark + 4]));
  if (mark == Text::npos || mark < module.rfind(".entry ", position)) return "";
  const auto words = split(line_from(module, mark), " \t,");
  size_t file = module.find(".file");
  while (file != Text::npos && !is_file(line_from(module, file), words.at(1)))
    file = module.find(".file", file + 1);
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
