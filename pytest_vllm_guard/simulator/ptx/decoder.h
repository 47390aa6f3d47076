// Hands a statement to the instruction groups piece by piece. Any modifier, type or operand that no
// group takes makes the instruction unknown, so none is ever ignored by accident.
#pragma once

#include <initializer_list>
#include <map>
#include <optional>

#include "program.h"
#include "registers.h"

namespace ptx {

class Decoder {
 public:
  explicit Decoder(const KernelText& kernel);
  Program finish() &&;

  bool is(Text opcode) const { return opcode_ == opcode; }
  bool take(Text modifier);
  // The first of these that the statement has, as an index.
  std::optional<int> take_one_of(std::initializer_list<Text> modifiers);
  void ignore(std::initializer_list<Text> modifiers);
  void require(std::initializer_list<Text> modifiers);
  std::optional<Text> take_starting_with(Text prefix);
  Space take_space();

  Text next_type() const { return types_.empty() ? "" : types_.front(); }
  Text take_type();
  size_t types_left() const { return types_.size(); }
  size_t operands_left() const { return operands_.size(); }
  Text take_operand();
  void take_the_rest();

  // Each of these adds to the operands of the instruction.
  void read(Text operand, int bits = 32);
  void write(Text operand, int bits = 32);
  size_t read_vector(Text operand, int bits = 32);
  size_t write_vector(Text operand, int bits = 32);
  void read_constant(uint64_t value);
  void read_special(SpecialPlane plane);
  void read_address(Text operand, Space space);

  // Also adds the first operand, which a collective instruction starts with.
  void gather(Text members = "-1");
  bool is_predicate(Text operand) const;
  bool is_in_a_function() const;
  bool mentions(Text name) const { return statement_.text.find(name) != Text::npos; }
  uint32_t label(Text name) const;
  const std::vector<Text>& table_of_labels(Text name) const;
  // For a statement that becomes several instructions. It must have no guard.
  void start_another();

  Instruction& instruction() { return program_.instructions.back(); }
  // Both return true, as a group does for a statement that it knows.
  bool emit(Handler handler, uint32_t detail = 0);
  bool emit(Flow flow, Handler handler = nullptr, uint32_t detail = 0);
  [[noreturn]] void reject(Text what) const;

 private:
  struct Register {
    uint32_t number;
    int bits;
  };

  void lay_out_variables();
  void decode(const Statement& statement);
  void start_instruction();
  void split_statement(Text text);
  void extend_narrow_results();
  std::optional<Register> find_register(Text name) const;
  void mention(Register reg, bool is_written);
  void mention_value(std::map<uint64_t, uint32_t>& registers, uint64_t value);

  const KernelText& kernel_;
  Program program_;
  std::map<Text, uint64_t> symbols_;
  std::map<Text, uint32_t> shared_symbols_;
  std::map<uint64_t, uint32_t> constants_, shared_addresses_;  // The register of each value.
  uint32_t register_count_;
  std::vector<Mention> mentions_;
  std::vector<uint32_t> first_operands_, statement_starts_, local_offsets_;

  Statement statement_;
  Text opcode_, guard_;
  std::vector<Text> modifiers_, types_, operands_;
  bool is_signed_;
  int address_count_;
  std::vector<Register> narrow_results_;
};

// Of `{a, b}`, or of an operand that stands alone.
std::vector<Text> elements_of(Text operand);

// The instruction groups. Each returns false for a statement that is not its own.
bool decode_async_copy(Decoder&);
bool decode_atomic(Decoder&);
bool decode_carry(Decoder&);
bool decode_cluster_work(Decoder&);
bool decode_comparison(Decoder&);
bool decode_control(Decoder&);
bool decode_conversion(Decoder&);
bool decode_floating(Decoder&);
bool decode_integer(Decoder&);
bool decode_load_store(Decoder&);
bool decode_matrix(Decoder&);
bool decode_mbarrier(Decoder&);
bool decode_move(Decoder&);
bool decode_tensor_access(Decoder&);
bool decode_tensor_copy(Decoder&);
bool decode_tensor_core(Decoder&);
bool decode_tensor_map(Decoder&);
bool decode_warp(Decoder&);
bool decode_warpgroup(Decoder&);

bool emit_nothing(Decoder&);

// Takes the scope and the ordering of an access. False if it has neither.
bool take_ordering(Decoder&);

// Fills the high plane of its one operand from the low one, with the sign if the detail is 1.
void extend_to_64_bits(Warp&, const Instruction&, Mask);

}  // namespace ptx
