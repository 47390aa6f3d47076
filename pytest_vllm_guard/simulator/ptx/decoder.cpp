#include "decoder.h"

#include <algorithm>
#include <cctype>

#include "errors.h"

namespace ptx {
namespace {

constexpr bool (*kGroups[])(Decoder&) = {
    decode_cluster_work, decode_move,          decode_carry,      decode_integer,
    decode_floating,     decode_comparison,    decode_control,    decode_conversion,
    decode_load_store,   decode_tensor_copy,   decode_async_copy, decode_matrix,
    decode_warp,         decode_mbarrier,      decode_warpgroup,  decode_atomic,
    decode_tensor_core,  decode_tensor_access, decode_tensor_map};

std::optional<uint32_t> special_plane(Text name) {
  static const std::map<Text, uint32_t> kWithAxes = {{"%tid", kThreadIndex},
                                                     {"%ntid", kBlockSize},
                                                     {"%ctaid", kBlockIndex},
                                                     {"%nctaid", kGridSize},
                                                     {"%cluster_ctaid", kPlaceInCluster},
                                                     {"%cluster_nctaid", kClusterSize},
                                                     {"%clusterid", kClusterIndex},
                                                     {"%nclusterid", kClusterGrid}};
  static const std::map<Text, uint32_t> kPlain = {{"%laneid", kLaneIndex},
                                                  {"%lanemask_lt", kLowerLanes},
                                                  {"%lanemask_le", kLanesUpToThis},
                                                  {"%lanemask_gt", kHigherLanes},
                                                  {"%lanemask_ge", kLanesFromThis},
                                                  {"%lanemask_eq", kThisLane},
                                                  {"%warpid", kWarpIndex},
                                                  {"%envreg1", kGridWorkspaceHigh},
                                                  {"%envreg2", kGridWorkspaceLow},
                                                  {"%cluster_ctarank", kRankInCluster},
                                                  {"%cluster_nctarank", kBlocksInCluster}};
  if (const auto found = kPlain.find(name); found != kPlain.end()) return found->second;
  if (name.size() < 3 || name[name.size() - 2] != '.') return std::nullopt;
  const auto found = kWithAxes.find(name.substr(0, name.size() - 2));
  const size_t axis = Text("xyz").find(name.back());
  if (found == kWithAxes.end() || axis == Text::npos) return std::nullopt;
  return found->second + axis;
}

Text inside(Text operand) { return trim(operand.substr(1, operand.size() - 2)); }

uint32_t align(uint32_t offset, uint32_t alignment) {
  return (offset + alignment - 1) / alignment * alignment;
}

template <typename Item>
Item take_first(std::vector<Item>& items) {
  const Item first = items.front();
  items.erase(items.begin());
  return first;
}

}  // namespace

std::vector<Text> elements_of(Text operand) {
  return operand.starts_with('{') ? split(inside(operand), ",") : std::vector{operand};
}

Program decode(const KernelText& kernel) { return Decoder(kernel).finish(); }

Decoder::Decoder(const KernelText& kernel)
    : kernel_(kernel), register_count_(kSpecialPlanes + kernel.register_count) {
  lay_out_variables();
  for (const Statement& statement : kernel.statements) {
    statement_starts_.push_back(program_.instructions.size());
    decode(statement);
  }
}

void Decoder::lay_out_variables() {
  const auto place = [&](const Variable& variable, uint32_t& end) {
    const uint32_t offset = align(end, variable.alignment);
    symbols_[variable.name] = offset;
    end = offset + variable.size;
    return Program::Span{offset, variable.size};
  };
  for (const Variable& each : kernel_.parameters) {
    program_.parameters.push_back(place(each, program_.parameter_bytes));
  }
  for (const Variable& each : kernel_.local) {
    local_offsets_.push_back(place(each, program_.local_bytes).offset);
  }
  for (const auto& [name, bytes] : kernel_.data) {
    program_.data.resize(align(program_.data.size(), 16));
    symbols_[name] = kModuleData + program_.data.size();
    program_.data.insert(program_.data.end(), bytes.begin(), bytes.end());
  }
  uint32_t& end = program_.dynamic_shared_start = kSharedStart;
  const auto share = [&](const Variable& each) {
    shared_symbols_[each.name] = place(each, end).offset;
  };
  for (const Variable& each : kernel_.shared) share(each);
  for (const Variable& each : kernel_.dynamic_shared) end = align(end, each.alignment);
  for (const Variable& each : kernel_.dynamic_shared) share(each);
  symbols_["WARP_SZ"] = kLanes;
}

// An unknown instruction matters only if it is reached.
void Decoder::decode(const Statement& statement) {
  statement_ = statement;
  split_statement(statement.text);
  narrow_results_.clear();
  try {
    start_instruction();
    if (std::none_of(std::begin(kGroups), std::end(kGroups),
                     [&](auto group) { return group(*this); })) {
      reject("");
    }
    if (!modifiers_.empty()) reject("." + std::string(modifiers_.front()));
    if (!types_.empty()) reject("." + std::string(types_.front()));
    if (!operands_.empty()) reject("so many operands");
    extend_narrow_results();
  } catch (const Unknown& unknown) {
    emit(Flow::kUnknown, nullptr, program_.unknowns.size());
    program_.unknowns.push_back(unknown.what());
  }
}

void Decoder::split_statement(Text text) {
  guard_ = {};
  if (text[0] == '@') {
    const size_t end = text.find_first_of(" \t\n");
    guard_ = text.substr(1, end - 1);
    text = trim(text.substr(std::min(end, text.size())));
  }
  const size_t end = std::min(text.find_first_of(" \t\n{["), text.size());
  operands_ = split(text.substr(end), ",");
  std::vector<Text> words = split(text.substr(0, end), ".");
  opcode_ = words.empty() ? "" : take_first(words);
  modifiers_.clear();
  types_.clear();
  for (Text word : words) (bits_of(word) ? types_ : modifiers_).push_back(word);
  is_signed_ = next_type().starts_with('s');
}

void Decoder::start_instruction() {
  program_.instructions.emplace_back();
  program_.texts.push_back(statement_.text);
  address_count_ = 0;
  first_operands_.push_back(mentions_.size());
  if (guard_.empty()) return;
  const bool is_negated = guard_[0] == '!';
  read(guard_.substr(is_negated), 1);
  instruction().when = is_negated ? Instruction::kIfFalse : Instruction::kIfTrue;
}

// A load or a conversion may put 32 bits or fewer into a 64-bit register.
void Decoder::extend_narrow_results() {
  for (const Register& result : narrow_results_) {
    start_instruction();
    mention(result, false);
    emit(extend_to_64_bits, is_signed_);
  }
}

Program Decoder::finish() && {
  auto& instructions = program_.instructions;
  std::vector<bool> starts_run(instructions.size() + 1);
  for (size_t i = 0; i < instructions.size(); ++i) {
    if (instructions[i].flow != Flow::kBranch) continue;
    instructions[i].detail = statement_starts_[instructions[i].detail];
    starts_run[i + 1] = starts_run[instructions[i].detail] = true;
  }
  const Placement placed = place_registers(mentions_, starts_run, register_count_);
  program_.planes = placed.planes;
  for (const Mention& each : mentions_) program_.operands.push_back(placed.plane_of[each.number]);
  for (size_t i = 0; i < instructions.size(); ++i) {
    Instruction& each = instructions[i];
    each.operands = program_.operands.data() + first_operands_[i];
    if (each.when != Instruction::kAlways) each.guard = *each.operands++;
  }
  for (const auto& [value, number] : constants_) {
    program_.constants.emplace_back(placed.plane_of[number], value);
    program_.constants.emplace_back(placed.plane_of[number] + 1, value >> 32);
  }
  for (const auto& [value, number] : shared_addresses_) {
    program_.shared_addresses.emplace_back(placed.plane_of[number], value);
    program_.constants.emplace_back(placed.plane_of[number] + 1, 0);
  }
  program_.cluster = kernel_.cluster;
  return std::move(program_);
}

bool Decoder::take(Text modifier) { return std::erase(modifiers_, modifier); }

std::optional<int> Decoder::take_one_of(std::initializer_list<Text> modifiers) {
  for (const Text& each : modifiers) {
    if (take(each)) return &each - modifiers.begin();
  }
  return std::nullopt;
}

void Decoder::ignore(std::initializer_list<Text> modifiers) {
  for (Text each : modifiers) take(each);
}

void Decoder::require(std::initializer_list<Text> modifiers) {
  for (Text each : modifiers) {
    if (!take(each)) reject("no ." + std::string(each));
  }
}

std::optional<Text> Decoder::take_starting_with(Text prefix) {
  for (Text each : modifiers_) {
    if (each.starts_with(prefix) && take(each)) return each.substr(prefix.size());
  }
  return std::nullopt;
}

Space Decoder::take_space() {
  if (take_one_of({"global", "const"})) return Space::kGlobal;
  if (take_one_of({"shared", "shared::cta", "shared::cluster"})) return Space::kShared;
  if (take("local")) return Space::kLocal;
  return take("param") ? Space::kParameter : Space::kGeneric;
}

Text Decoder::take_type() {
  if (types_.empty()) reject("no type that is known");
  return take_first(types_);
}

Text Decoder::take_operand() {
  if (operands_.empty()) reject("so few operands");
  return take_first(operands_);
}

void Decoder::take_the_rest() {
  modifiers_.clear();
  types_.clear();
  operands_.clear();
}

std::optional<Decoder::Register> Decoder::find_register(Text name) const {
  if (name == "_") return Register{kSink, 64};
  const RegisterFamily* family = kernel_.find(kernel_.registers, statement_.scope, name);
  uint64_t index = 0;
  if (const size_t digits = name.find_last_not_of("0123456789") + 1;
      !family && digits < name.size()) {
    family = kernel_.find(kernel_.registers, statement_.scope, name.substr(0, digits));
    index = std::stoull(std::string(name.substr(digits, 10)));
  }
  if (!family || index >= family->count) return std::nullopt;
  return Register{static_cast<uint32_t>(kSpecialPlanes + family->first + index), family->bits};
}

void Decoder::mention(Register reg, bool is_written) {
  const uint32_t instruction = program_.instructions.size() - 1;
  mentions_.push_back({reg.number, instruction, reg.bits == 64, is_written && guard_.empty()});
}

void Decoder::read(Text operand, int bits) {
  if (operand.empty()) reject("an empty operand");
  if (operand[0] == '{') return read(inside(operand), bits);
  if (std::isdigit(operand[0]) || operand[0] == '-') return read_constant(parse_number(operand));
  if (const auto reg = find_register(operand); reg && (bits <= 32 || reg->bits == 64)) {
    return mention(*reg, false);
  }
  if (const auto plane = special_plane(operand); plane && bits <= 32) {
    return read_special(static_cast<SpecialPlane>(*plane));
  }
  if (const auto shared = shared_symbols_.find(operand); shared != shared_symbols_.end()) {
    return mention_value(shared_addresses_, shared->second);
  }
  const auto symbol = symbols_.find(operand);
  if (symbol == symbols_.end()) reject("the operand " + std::string(operand));
  read_constant(symbol->second);
}

void Decoder::write(Text operand, int bits) {
  if (operand.starts_with('{')) return write(inside(operand), bits);
  const auto reg = find_register(operand);
  if (!reg || (bits > 32 && reg->bits < 64)) reject("the result " + std::string(operand));
  if (bits <= 32 && reg->bits == 64 && reg->number != kSink) narrow_results_.push_back(*reg);
  mention(*reg, true);
}

size_t Decoder::read_vector(Text operand, int bits) {
  const auto elements = elements_of(operand);
  for (Text each : elements) read(each, bits);
  return elements.size();
}

size_t Decoder::write_vector(Text operand, int bits) {
  const auto elements = elements_of(operand);
  for (Text each : elements) write(each, bits);
  return elements.size();
}

void Decoder::mention_value(std::map<uint64_t, uint32_t>& registers, uint64_t value) {
  const auto [entry, is_new] = registers.try_emplace(value, register_count_);
  register_count_ += is_new;
  mention({entry->second, 64}, false);
}

void Decoder::read_constant(uint64_t value) { mention_value(constants_, value); }

void Decoder::read_special(SpecialPlane plane) { mention({plane, 32}, false); }

void Decoder::read_address(Text operand, Space space) {
  if (!operand.starts_with('[')) reject("the address " + std::string(operand));
  const Text sum = inside(operand);
  const size_t plus = sum.find('+');
  const int64_t offset = plus == Text::npos ? 0 : parse_number(trim(sum.substr(plus + 1)));
  if (offset != static_cast<int32_t>(offset)) reject("so large an offset");
  const Text base = trim(sum.substr(0, plus));
  if (const uint32_t* argument = kernel_.find(kernel_.call_parameters, statement_.scope, base)) {
    read_constant(local_offsets_[*argument]);
    space = Space::kLocal;
  } else if (space == Space::kParameter && is_in_a_function()) {
    reject("the address of an argument");
  } else {
    read(base, space == Space::kGeneric || space == Space::kGlobal ? 64 : 32);
  }
  instruction().addresses[address_count_++] = {static_cast<int32_t>(offset), space};
}

void Decoder::gather(Text members) {
  instruction().flow = Flow::kCollective;
  read(members);
}

bool Decoder::is_predicate(Text operand) const {
  const auto reg = find_register(operand);
  return reg && reg->bits == 1;
}

bool Decoder::is_in_a_function() const {
  return kernel_.find(kernel_.labels, statement_.scope, kReturnLabel);
}

uint32_t Decoder::label(Text name) const {
  const uint32_t* statement = kernel_.find(kernel_.labels, statement_.scope, name);
  if (!statement) reject("the label " + std::string(name));
  return *statement;
}

const std::vector<Text>& Decoder::table_of_labels(Text name) const {
  const auto* labels = kernel_.find(kernel_.tables_of_labels, statement_.scope, name);
  if (!labels) reject("the table " + std::string(name));
  return *labels;
}

void Decoder::start_another() {
  if (!guard_.empty()) reject("a guard");
  start_instruction();
}

bool Decoder::emit(Handler handler, uint32_t detail) {
  return emit(instruction().flow, handler, detail);
}

bool Decoder::emit(Flow flow, Handler handler, uint32_t detail) {
  instruction().flow = flow;
  instruction().run = handler;
  instruction().detail = detail;
  return true;
}

void Decoder::reject(Text what) const {
  const Text text = trim(statement_.text.substr(guard_.empty() ? 0 : guard_.size() + 1));
  const std::string name(text.substr(0, text.find_first_of(" \t\n{[")));
  throw Unknown("`" + name + "`" + (what.empty() ? "" : " with " + std::string(what)));
}

}  // namespace ptx
