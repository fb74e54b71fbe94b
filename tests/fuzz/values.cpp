// What peers send inside messages, and what people type.

#include <array>

#include "fuzz/targets.hpp"
#include "shardwire/base/encoding/sealed.hpp"
#include "shardwire/base/encoding/wire_variant.hpp"
#include "shardwire/cli/repl/syntax.hpp"
#include "shardwire/services/sync/protocol.hpp"
#include "shardwire/tensor/plan/read_plan.hpp"

namespace shardwire::fuzz {
namespace {

void check_within_buffer(const handle& tensor) {
  auto hull = tensor.geometry().hull();
  require(hull && hull->begin >= 0 && hull->end <= tensor.descriptor().size,
          "a handle stays within its buffer");
}

void check_handle(const handle& whole) {
  check_within_buffer(whole);
  auto again = handle::from_bytes(whole.to_bytes());
  require(again && again->to_bytes() == whole.to_bytes(), "a handle survives its bytes");
  const auto& shape = whole.geometry().shape;
  for (size_t i = 0; i < shape.size(); ++i)
    for (const auto& part : {whole.slice(i, 1, shape[i], 2), whole.slice(i, shape[i] - 1, -1, -1),
                             whole.transpose(0, i)})
      if (part)
        check_within_buffer(*part);
}

catalog wanted_tensors() {
  catalog_builder builder;
  for (const char* name : {"a", "b"})
    builder.add(builder.add_name(name),
                {{4, 6}, {{0, 2}, {4, 3}}, geometry::dense(dtype::bf16, {4, 3})}, name[0]);
  return builder.finish();
}

void check_plan(const catalog& offered) {
  static const auto wanted = wanted_tensors();
  auto made = plan_reads(std::array{&offered}, wanted);
  if (!made)
    return;
  int64_t elements = 0;
  for (const auto& read : made->by_source.front()) {
    auto [from, to] = made->memory_of(read, offered, wanted);
    auto hull = to.hull();
    require(from.shape == to.shape && hull && hull->begin >= 0 && hull->end <= 24,
            "a read stays within its destination");
    elements += to.elements();
  }
  require(elements == 24, "a plan reads each wanted element once");
}

repl::variables sample_variables() {
  auto buffer = std::make_shared<buffer_descriptor>(buffer_descriptor{.generation = 1, .size = 96});
  json tensor = *handle::make(buffer, geometry::dense(dtype::f32, {2, 3, 4}));
  return {{"h", tensor}, {"list", json::array({1, tensor, json::array({"x"})})}};
}

} // namespace

void handles(std::string_view input) {
  // Sealed here too, since no fuzzer finds a checksum.
  for (const auto& bytes : {std::string{input}, sealed_format{"SWH"}.seal(std::string{input})})
    if (auto parsed = handle::from_bytes(bytes))
      check_handle(*parsed);
  if (auto parsed = publisher_handle::from_bytes(sealed_format{"SWP"}.seal(std::string{input})))
    require(publisher_handle::from_bytes(parsed->to_bytes()).has_value(), "it survives its bytes");
  if (auto address = peer_id::parse(input))
    require(!address->endpoints.empty(), "an address has an endpoint");
}

void manifests(std::string_view input) {
  using reply =
      std::variant<sync::description, sync::parked, sync::grant, sync::ended, sync::handles,
                   sync::packed, sync::joined, sync::digests, sync::group_state>;
  if (auto message = decode_variant<sync::request>(input))
    require(decode_variant<sync::request>(encode_variant(*message)).has_value(),
            "it survives its bytes");
  if (auto message = decode_variant<reply>(input))
    require(decode_variant<reply>(encode_variant(*message)).has_value(), "it survives its bytes");
  static const auto names = std::make_shared<catalog::name_list>(catalog::name_list{"a", "b", "c"});
  if (auto offered = sync::decode_entries(input, names))
    check_plan(*offered);
}

void repl_lines(std::string_view input) {
  static const auto known = sample_variables();
  if (auto words = repl::shell_words(input))
    require(words->size() <= input.size(), "each word has a letter or a quote");
  auto rest = input;
  auto word = repl::take_word(rest);
  require(word.size() + rest.size() <= input.size(), "a word is taken from its line");
  for (bool has_endpoint : {false, true})
    if (auto target = repl::parse_target(word, has_endpoint))
      require(word.starts_with(target->name), "a target starts with its name");
  if (auto value = repl::parse_value(rest, known))
    require(repl::show(*value).find_first_of("\033\n\r") == std::string::npos,
            "a value is shown as one line of text");
  if (auto part = repl::slice_handle(known.at("h").get<handle>(), rest))
    check_within_buffer(*part);
}

} // namespace shardwire::fuzz
