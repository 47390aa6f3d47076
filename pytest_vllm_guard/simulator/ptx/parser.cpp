#include "parser.h"

#include <cstdlib>
#include <string>

#include "errors.h"

namespace ptx {
namespace {

constexpr Text kSpaces = " \t\r\n";
constexpr size_t kNowhere = Text::npos;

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
  const int bits = bits_of(words.at(0).substr(1));
  if (!bits || bits > 64) return;  // Using one of these is then unknown.
  for (size_t i = 1; i < words.size(); ++i) {
    const Text word = words[i];
    const size_t angle = word.find('<');
    const uint32_t count =
        angle == kNowhere ? 1 : parse_number(word.substr(angle + 1, word.size() - angle - 2));
    kernel.registers[{scope, word.substr(0, angle)}] = {kernel.register_count, count, bits};
    kernel.register_count += count;
  }
}

// Returns where the kernel's closing brace is.
size_t parse_body(KernelText& kernel, Text module, size_t at) {
  for (int scope = -1;;) {
    at = module.find_first_not_of(kSpaces, at);
    if (at == kNowhere) throw Unknown("PTX that ends within a kernel");
    const Text rest = module.substr(at);
    if (rest[0] == '{') {
      kernel.parent_scope.push_back(scope);
      scope = kernel.parent_scope.size() - 1;
      ++at;
    } else if (rest[0] == '}') {
      scope = kernel.parent_scope[scope];
      if (scope < 0) return at;
      ++at;
    } else if (rest.starts_with("//") || rest.starts_with(".loc\t") || rest.starts_with(".loc ")) {
      at = position_of(module, "\n", at);
    } else if (size_t end = rest.find_first_of(":.;@[{"); end != kNowhere && rest[end] == ':') {
      kernel.labels[{scope, trim(rest.substr(0, end))}] = kernel.statements.size();
      at += end + 1;
    } else {
      const Text text = rest.substr(0, position_of(rest, ";", 0));
      at += text.size() + 1;
      if (text.starts_with(".reg")) declare_registers(kernel, text, scope);
      if (text.starts_with(".local")) kernel.local.push_back(parse_variable(text));
      if (!text.empty() && text[0] != '.') kernel.statements.push_back({trim(text), scope});
    }
  }
}

// These may be declared outside the kernel, and a block has only those that its kernel names.
void find_shared_variables(KernelText& kernel, Text module, Text body) {
  constexpr Text kStart = ".shared .align";
  for (size_t at = module.find(kStart); at != kNowhere; at = module.find(kStart, at + 1)) {
    const Variable variable = parse_variable(module.substr(at, position_of(module, ";", at) - at));
    if (body.find(variable.name) == kNowhere) continue;
    (variable.size ? kernel.shared : kernel.dynamic_shared).push_back(variable);
  }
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
  const size_t end = parse_body(kernel, module, start);
  kernel.statements.push_back({"ret", 0});
  find_shared_variables(kernel, module.substr(0, end), module.substr(start, end - start));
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
      {"pred", 1},  {"b8", 8},      {"u8", 8},      {"s8", 8},      {"e4m3", 8},
      {"e5m2", 8},  {"b16", 16},    {"u16", 16},    {"s16", 16},    {"f16", 16},
      {"bf16", 16}, {"e4m3x2", 16}, {"e5m2x2", 16}, {"b32", 32},    {"u32", 32},
      {"s32", 32},  {"f32", 32},    {"f16x2", 32},  {"bf16x2", 32}, {"b64", 64},
      {"u64", 64},  {"s64", 64},    {"f64", 64},    {"tf32", 32},   {"f32x2", 64}};
  const auto found = kBits.find(type);
  return found == kBits.end() ? 0 : found->second;
}

uint64_t parse_number(Text text) {
  if (text == "0." || text == "0.0") return 0;  // The bits of other decimals depend on the type.
  const std::string digits(text);
  const bool is_float = text.size() > 2 && text[0] == '0' && Text("fFdD").find(text[1]) != kNowhere;
  char* end;
  const uint64_t value =
      std::strtoull(digits.c_str() + (is_float ? 2 : 0), &end, is_float ? 16 : 0);
  if (text.empty() || (*end && Text(end) != "U")) throw Unknown("the number " + digits);
  return value;
}

}  // namespace ptx
