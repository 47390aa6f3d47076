#include "parser.h"

#include <algorithm>
#include <cstdlib>
#include <string>

#include "errors.h"

namespace ptx {
namespace {

constexpr Text kSpaces = " \t\r\n";
constexpr size_t kNowhere = Text::npos;
constexpr int kDeepestCall = 6;  // A call that lies deeper, as in recursion, is unknown.

size_t position_of(Text text, Text wanted, size_t from) {
  const size_t position = text.find(wanted, from);
  if (position == kNowhere) throw Unknown("PTX that lacks `" + std::string(wanted) + "`");
  return position;
}

// As in `.shared .align 16 .b8 name[64]`.
Variable parse_variable(Text declaration) {
  const auto words = split(declaration, kSpaces);
  uint32_t element = 1, alignment = 0;
  bool is_pointer = false;  // Its alignment is that of what it points to.
  for (size_t i = 0; i + 1 < words.size(); ++i) {
    is_pointer |= words[i] == ".ptr";
    if (words[i] == ".align" && !is_pointer) alignment = parse_number(words[i + 1]);
    if (int bits = bits_of(words[i].substr(1))) element = bits / 8;
  }
  const Text last = words.back();
  const size_t bracket = last.find('[');
  uint32_t count = 1;
  if (bracket != kNowhere) {
    const Text inside = last.substr(bracket + 1, last.size() - bracket - 2);
    count = inside.empty() ? 0 : parse_number(inside);
  }
  return {last.substr(0, bracket), element * count, alignment ? alignment : element};
}

void declare_registers(KernelText& kernel, Text declaration, int scope) {
  const auto words = split(declaration.substr(Text(".reg").size()), ", \t\r\n");
  // Only cluster launch control may use a register of 128 bits, and it needs half.
  const int bits = words.at(0) == ".b128" ? 64 : bits_of(words[0].substr(1));
  if (!bits) return;  // Using one of these is then unknown.
  for (size_t i = 1; i < words.size(); ++i) {
    const Text word = words[i];
    const size_t angle = word.find('<');
    const uint32_t count =
        angle == kNowhere ? 1 : parse_number(word.substr(angle + 1, word.size() - angle - 2));
    kernel.registers[{scope, word.substr(0, angle)}] = {kernel.register_count, count, bits};
    kernel.register_count += count;
  }
}

int open_scope(KernelText& kernel, int parent) {
  kernel.parent_scope.push_back(parent);
  return kernel.parent_scope.size() - 1;
}

// Of `(a, b) name (c)` and the like, where both lists may be missing.
struct Signature {
  Text name;
  std::vector<Text> parameters;  // The result, if there is one, comes first.

  explicit Signature(Text text) {
    while (!(text = trim(text)).empty()) {
      const bool is_list = text[0] == '(';
      const size_t end = is_list ? position_of(text, ")", 0) + 1
                                 : std::min(text.find_first_of("(, \t\r\n", 1), text.size());
      if (is_list) {
        for (Text each : split(text.substr(1, end - 2), ",")) parameters.push_back(each);
      } else if (name.empty() && text[0] != ',') {
        name = text.substr(0, end);
      }
      text.remove_prefix(!is_list && text[0] == ',' ? 1 : end);
    }
  }
};

size_t parse_body(KernelText& kernel, Text module, size_t at, int outer, int depth);

// Returns false if the module only declares the function.
bool inline_call(KernelText& kernel, Text module, Text statement, int scope, int depth) {
  if (!statement.starts_with("call") || depth == kDeepestCall) return false;
  const Signature call(
      statement.substr(std::min(statement.find_first_of(kSpaces), statement.size())));
  constexpr Text kStart = ".func";
  for (size_t at = module.find(kStart); at != kNowhere; at = module.find(kStart, at + 1)) {
    const size_t start = at + kStart.size(), end = module.find_first_of("{;", at);
    if (end == kNowhere || module[end] != '{') continue;
    const Signature function(module.substr(start, end - start));
    if (function.name != call.name || function.parameters.size() != call.parameters.size())
      continue;
    const int inner = open_scope(kernel, scope);
    for (size_t i = 0; i < call.parameters.size(); ++i) {
      const uint32_t* given = kernel.find(kernel.call_parameters, scope, call.parameters[i]);
      if (!given) return false;
      kernel.call_parameters[{inner, parse_variable(function.parameters[i]).name}] = *given;
    }
    parse_body(kernel, module, end, inner, depth + 1);
    kernel.labels[{inner, kReturnLabel}] = kernel.statements.size();
    return true;
  }
  return false;
}

// Returns where the closing brace is.
size_t parse_body(KernelText& kernel, Text module, size_t at, int outer, int depth) {
  Text label;
  for (int scope = outer;;) {
    at = module.find_first_not_of(kSpaces, at);
    if (at == kNowhere) throw Unknown("PTX that ends within a kernel");
    const Text rest = module.substr(at);
    if (rest[0] == '{') {
      scope = open_scope(kernel, scope);
      ++at;
    } else if (rest[0] == '}') {
      scope = kernel.parent_scope[scope];
      if (scope == outer) return at;
      ++at;
    } else if (rest.starts_with("//") || rest.starts_with(".loc\t") || rest.starts_with(".loc ")) {
      at = position_of(module, "\n", at);
    } else if (size_t end = rest.find_first_of(":.;@[{"); end != kNowhere && rest[end] == ':') {
      label = trim(rest.substr(0, end));
      kernel.labels[{scope, label}] = kernel.statements.size();
      at += end + 1;
    } else {
      const Text text = rest.substr(0, position_of(rest, ";", 0));
      at += text.size() + 1;
      if (text.starts_with(".reg")) declare_registers(kernel, text, scope);
      if (constexpr Text kTable = ".branchtargets"; text.starts_with(kTable)) {
        kernel.tables_of_labels[{scope, label}] = split(text.substr(kTable.size()), ",");
      }
      if (text.starts_with(".local")) kernel.local.push_back(parse_variable(text));
      if (text.starts_with(".param")) {
        const Variable variable = parse_variable(text);
        kernel.call_parameters[{scope, variable.name}] = kernel.local.size();
        kernel.local.push_back(variable);
      }
      if (!text.empty() && text[0] != '.' && !inline_call(kernel, module, text, scope, depth)) {
        kernel.statements.push_back({trim(text), scope});
      }
    }
  }
}

bool is_named(const KernelText& kernel, Text name) {
  return std::any_of(kernel.statements.begin(), kernel.statements.end(),
                     [&](const Statement& each) { return each.text.find(name) != kNowhere; });
}

// Only arrays of bytes that have a value are taken, since the host may write the others.
void find_data(KernelText& kernel, Text module) {
  constexpr Text kValue = "] = {";
  for (size_t at = module.find(kValue); at != kNowhere; at = module.find(kValue, at + 1)) {
    const size_t line = module.rfind('\n', at) + 1, first = at + kValue.size();
    const Text declaration = module.substr(line, at + 1 - line);
    const Text values = module.substr(first, position_of(module, "}", at) - first);
    if (declaration.find(".b8 ") == kNowhere ||
        values.find_first_not_of("0123456789, ") != kNowhere) {
      continue;
    }
    const Variable variable = parse_variable(declaration);
    if (!is_named(kernel, variable.name)) continue;
    Data& data = kernel.data.emplace_back(Data{variable.name, {}});
    for (Text each : split(values, ",")) data.bytes.push_back(parse_number(each));
    data.bytes.resize(variable.size);
  }
}

// These may be declared outside the kernel, and a block has only those that its kernel names.
void find_shared_variables(KernelText& kernel, Text module) {
  constexpr Text kStart = ".shared .align";
  for (size_t at = module.find(kStart); at != kNowhere; at = module.find(kStart, at + 1)) {
    const Variable variable = parse_variable(module.substr(at, position_of(module, ";", at) - at));
    if (!is_named(kernel, variable.name)) continue;
    (variable.size ? kernel.shared : kernel.dynamic_shared).push_back(variable);
  }
}

void find_cluster_size(KernelText& kernel, Text directives) {
  constexpr Text kStart = ".reqnctapercluster";
  const size_t at = directives.find(kStart);
  if (at == kNowhere) return;
  const Text rest = directives.substr(at + kStart.size());
  const auto sizes = split(rest.substr(0, rest.find('\n')), ",");
  for (size_t i = 0; i < 3; ++i) kernel.cluster[i] = i < sizes.size() ? parse_number(sizes[i]) : 1;
}

}  // namespace

KernelText parse(Text module, Text name) {
  KernelText kernel;
  const std::string entry = ".entry " + std::string(name) + "(";
  const size_t opening = position_of(module, entry, 0) + entry.size();
  const size_t closing = position_of(module, ")", opening);
  for (Text parameter : split(module.substr(opening, closing - opening), ",")) {
    kernel.parameters.push_back(parse_variable(parameter));
  }
  const size_t start = position_of(module, "{", closing);
  find_cluster_size(kernel, module.substr(closing, start - closing));
  parse_body(kernel, module, start, -1, 0);
  kernel.statements.push_back({"ret", 0});
  find_shared_variables(kernel, module);
  find_data(kernel, module);
  return kernel;
}

Text trim(Text text) {
  const size_t first = text.find_first_not_of(kSpaces);
  if (first == kNowhere) return {};
  return text.substr(first, text.find_last_not_of(kSpaces) - first + 1);
}

std::vector<Text> split(Text text, Text separators) {
  std::vector<Text> parts;
  int depth = 0;
  for (size_t start = 0, at = 0; at <= text.size(); ++at) {
    if (at < text.size()) {
      depth += (text[at] == '{' || text[at] == '[') - (text[at] == '}' || text[at] == ']');
      if (depth || separators.find(text[at]) == kNowhere) continue;
    }
    if (Text part = trim(text.substr(start, at - start)); !part.empty()) parts.push_back(part);
    start = at + 1;
  }
  return parts;
}

int bits_of(Text type) {
  static const std::map<Text, int> kBits = {
      {"pred", 1},     {"b8", 8},     {"u8", 8},     {"s8", 8},     {"e4m3", 8},    {"e5m2", 8},
      {"b16", 16},     {"u16", 16},   {"s16", 16},   {"f16", 16},   {"bf16", 16},   {"e4m3x2", 16},
      {"e5m2x2", 16},  {"b32", 32},   {"u32", 32},   {"s32", 32},   {"f32", 32},    {"f16x2", 32},
      {"bf16x2", 32},  {"b64", 64},   {"u64", 64},   {"s64", 64},   {"f64", 64},    {"tf32", 32},
      {"f32x2", 64},   {"u16x2", 32}, {"s16x2", 32}, {"e2m1x2", 8}, {"e2m3x2", 16}, {"e3m2x2", 16},
      {"ue8m0x2", 16}, {"u4", 4},     {"s4", 4}};
  const auto found = kBits.find(type);
  return found == kBits.end() ? 0 : found->second;
}

uint64_t parse_number(Text text) {
  if (text == "0." || text == "0.0") return 0;  // The bits of other decimals depend on the type.
  const std::string digits(text);
  const bool is_float = text.size() > 2 && text[0] == '0' && Text("fFdD").find(text[1]) != kNowhere;
  const bool is_binary = text.starts_with("0b") || text.starts_with("0B");
  const int base = is_float ? 16 : is_binary ? 2 : 0;
  char* end;
  const uint64_t value = std::strtoull(digits.c_str() + (base ? 2 : 0), &end, base);
  if (text.empty() || (*end && Text(end) != "U")) throw Unknown("the number " + digits);
  return value;
}

}  // namespace ptx
