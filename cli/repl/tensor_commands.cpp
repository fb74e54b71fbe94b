#include <iostream>

#include <fmt/ranges.h>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/cli/repl/session.hpp"
#include "shardwire/cli/repl/tensor_text.hpp"
#include "shardwire/runtime/mesh/mesh_access.hpp"

namespace shardwire::repl {
namespace {

/// The actors named "tensors" on those ranks, made on first use.
expected<actor_mesh> tensor_actors(const session& own, const std::string& selection) {
  SHARDWIRE_TRY(part, own.joined_procs(selection));
  SHARDWIRE_TRY(all, part.flatten("rank"));
  SHARDWIRE_TRY(listed, finish(part.list_actors()));
  dims have;
  for (const auto& one : listed)
    if (one.name == "tensors")
      have = one.processes;
  // On every rank if possible, so that later slices mean what they mean for the mesh.
  if (!have.empty() || !finish(own.current->spawn("tensors", "tensors")))
    for (int64_t i = 0; i < all.size(); ++i)
      if (std::find(have.begin(), have.end(), all.processes()[i]) == have.end())
        SHARDWIRE_CHECK(finish(all.slice("rank", i)->spawn("tensors", "tensors")));
  return mesh_access::actors_in(part, "tensors");
}

expected<json> create(session& own, std::string_view rest) {
  SHARDWIRE_TRY(named, parse_target(take_word(rest), false));
  auto type = take_word(rest);
  auto sizes = take_word(rest);
  dims shape;
  for (auto text : split(sizes, 'x'))
    shape.push_back(parse_integer(text).value_or(-1));
  if (named.name.empty() || *std::min_element(shape.begin(), shape.end()) < 0)
    return fail(errc::invalid_argument,
                "give a name, a dtype and a shape, as in `tensor w[gpus=0] f32 4x8`");
  SHARDWIRE_TRY(fill, parse_value(rest, own.values));
  SHARDWIRE_TRY(actors, tensor_actors(own, named.selection));
  SHARDWIRE_TRY(
      results,
      finish(actors.call(
          "create", {{"name", named.name}, {"shape", shape}, {"dtype", type}, {"fill", fill}})));
  SHARDWIRE_TRY(handles, print_results(actors.processes(), results));
  return own.values[named.name] = handles;
}

/// A buffer that has no name goes by its number.
std::string label_of(const handle& tensor) {
  return tensor.descriptor().name.empty() ? fmt::format("#{}", tensor.descriptor().id)
                                          : tensor.descriptor().name;
}

expected<json> print(session& own, std::string_view rest) {
  SHARDWIRE_TRY(tensor, find_buffer(own, rest));
  SHARDWIRE_TRY(text, tensor_text(own.wire, tensor));
  std::cout << text << '\n';
  return json(tensor);
}

expected<json> list_buffers(session& own, std::string_view rest) {
  SHARDWIRE_TRY(answers, ask_processes(own, rest, "buffers"));
  std::vector<std::vector<std::string>> rows{
      {"buffer", "number", "dtype", "shape", "bytes", "rights"}};
  auto all = json::array();
  for (const auto& [rank, listed] : answers) {
    SHARDWIRE_TRY(handles, value_as<std::vector<handle>>(listed));
    for (const auto& one : handles) {
      const auto& layout = one.geometry();
      all.push_back(one);
      rows.push_back(
          {fmt::format("{}:{}", rank, label_of(one)), fmt::format("#{}", one.descriptor().id),
           std::string{to_string(layout.type)}, to_string(layout.shape),
           format_bytes(layout.bytes()),
           one.descriptor().rights == access_rights::read_write ? "read, write" : "read"});
    }
  }
  print_table(rows, "<><<><");
  return all;
}

expected<json> list_segments(session& own, std::string_view rest) {
  SHARDWIRE_TRY(answers, ask_processes(own, rest, "segments"));
  std::vector<std::vector<std::string>> rows{
      {"rank", "address", "bytes", "memory", "users", "registrations"}};
  for (const auto& [rank, listed] : answers) {
    SHARDWIRE_TRY(ranges, value_as<std::vector<registered_range>>(listed));
    for (const auto& one : ranges) {
      std::string keys;
      for (const auto& [transport, own_keys] : one.keys)
        keys += fmt::format("{}{}{}{:#x}", keys.empty() ? "" : ", ", transport,
                            own_keys.empty() ? "" : " ", fmt::join(own_keys, "/"));
      rows.push_back({std::to_string(rank), fmt::format("{:#x}", one.address),
                      format_bytes(one.bytes), one.shareable ? "shareable" : "ordinary",
                      std::to_string(one.users), keys});
    }
  }
  print_table(rows, "><><><");
  return json{};
}

expected<json> reshard(session& own, std::string_view rest) {
  SHARDWIRE_TRY(arguments, shell_words(rest).and_then(parse_reshard));
  SHARDWIRE_CHECK(run_reshard(arguments, own.options, false));
  return json{};
}

} // namespace

expected<handle> find_buffer(const session& own, std::string_view text) {
  if (text.starts_with('$')) {
    SHARDWIRE_TRY(value, parse_value(text, own.values));
    if (!value.contains("$handle"))
      return fail(errc::invalid_argument, "{} is not a tensor; pick one{}", text,
                  value.is_array() ? ", as in " + std::string{text} + "[0]" : " from `buffers`");
    return value_as<handle>(value);
  }
  auto colon = text.find(':');
  auto rank = parse_integer(text.substr(0, colon));
  SHARDWIRE_TRY(all, own.procs());
  if (!rank || colon == std::string_view::npos || *rank < 0 || *rank >= all.size())
    return fail(
        errc::invalid_argument,
        "'{}' does not name a buffer; write $VARIABLE, or RANK:NAME as `buffers` shows them", text);
  auto name = text.substr(colon + 1, text.find('[') - colon - 1);
  SHARDWIRE_TRY(answers, ask_processes(own, coordinates_text(all.shape(), *rank), "buffers"));
  SHARDWIRE_TRY(handles, value_as<std::vector<handle>>(answers[*rank]));
  std::vector<std::string> labels;
  std::vector<handle> matches;
  for (const auto& one : handles)
    if (labels.emplace_back(label_of(one)) == name ||
        fmt::format("#{}", one.descriptor().id) == name)
      matches.push_back(one);
  if (matches.size() > 1)
    return fail(errc::invalid_argument,
                "rank {} has {} buffers named '{}'; use a number, as in {}:#{}", *rank,
                matches.size(), name, *rank, matches[0].descriptor().id);
  if (matches.empty())
    return fail(errc::not_found, "rank {} has no buffer '{}'; {}", *rank, name,
                suggest(name, labels, "it has none"));
  return slice_handle(matches.front(), text.substr(colon + 1 + name.size()));
}

std::vector<command> tensor_commands() {
  return {
      {"tensor", "NAME[SLICE] DTYPE SHAPE [FILL]", "Make a tensor on each rank", create},
      {"buffers", "[SLICE]", "List the exposed buffers", list_buffers},
      {"print", "BUFFER[INDEX]", "Show a buffer, or a part of it", print},
      {"segments", "[SLICE]", "List the registered memory", list_segments},
      {"reshard", "MODEL --to LAYOUT [FLAGS]", "Convert a model's files", reshard},
  };
}

} // namespace shardwire::repl
