#include <iostream>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/cli/repl/session.hpp"
#include "shardwire/cli/repl/tensor_text.hpp"
#include "shardwire/runtime/mesh/stores.hpp"

namespace shardwire::repl {
namespace {

expected<store> current_store(const session& own) {
  if (!own.current_store)
    return fail(errc::invalid_argument, "no store is in use; make one with `store NAME 1GiB`");
  return *own.current_store;
}

expected<void> choose_store(session& own, std::string_view rest) {
  SHARDWIRE_TRY(named, parse_target(take_word(rest), false));
  SHARDWIRE_TRY(part, own.joined_procs(named.selection));
  auto capacity = parse_bytes(trim(rest));
  if (!capacity && !trim(rest).empty())
    return fail(errc::invalid_argument, "'{}' is not a capacity; write a size such as 1GiB",
                trim(rest));
  auto volumes =
      finish(capacity ? spawn_store(part, named.name, *capacity) : find_store(part, named.name));
  if (!volumes && volumes.error().code == errc::not_found)
    return fail(errc::not_found, "there is no store '{}'; to make one, add a capacity such as 1GiB",
                named.name);
  SHARDWIRE_CHECK(volumes);
  return own.wire.open_store(*volumes).map(
      [&](const store& opened) { own.current_store = opened; });
}

expected<json> use_store(session& own, std::string_view rest) {
  if (!trim(rest).empty())
    SHARDWIRE_CHECK(choose_store(own, rest));
  SHARDWIRE_TRY(opened, current_store(own));
  SHARDWIRE_TRY(volumes, finish(opened.usage()));
  std::vector<std::vector<std::string>> rows{{"volume", "keys", "used", "capacity"}};
  for (const auto& one : volumes)
    rows.push_back({std::to_string(rows.size() - 1), one ? std::to_string(one->keys) : "lost",
                    one ? format_bytes(one->used_bytes) : "",
                    one ? format_bytes(one->capacity) : ""});
  print_table(rows);
  return json(opened.handle());
}

expected<json> put(session& own, std::string_view rest) {
  SHARDWIRE_TRY(opened, current_store(own));
  auto key = take_word(rest);
  SHARDWIRE_TRY(source, find_buffer(own, trim(rest)));
  SHARDWIRE_TRY(copy, view::allocate(source.geometry().type, source.geometry().shape));
  SHARDWIRE_CHECK(finish(own.wire.read(source, copy)));
  SHARDWIRE_CHECK(finish(opened.put(key, copy)));
  std::cout << fmt::format("{} on volume {}\n", format_bytes(copy.geometry.bytes()),
                           opened.home_of(key));
  return json{};
}

expected<json> get(session& own, std::string_view rest) {
  SHARDWIRE_TRY(opened, current_store(own));
  auto word = take_word(rest);
  auto key = word.substr(0, word.find('['));
  std::string names{trim(rest).empty() ? "*" : trim(rest)};
  SHARDWIRE_TRY(values,
                finish(opened.get_batch({{.key = key, .fetch = {names}, .ignore = {"*"}}})));
  if (values.front().fetched.empty())
    return fail_tensor(errc::not_found, key,
                       "none of its tensors matches '{}'; leave out the glob to show them all",
                       names);
  for (const auto& [name, tensor] : values.front().fetched) {
    SHARDWIRE_TRY(shown, finish(own.wire.expose(tensor)));
    SHARDWIRE_TRY(part, slice_handle(shown.handle(), word.substr(key.size())));
    SHARDWIRE_TRY(text, tensor_text(own.wire, part));
    std::cout << (name == key ? "" : printable(name) + ": ") << text << '\n';
  }
  return json{};
}

expected<json> list_keys(session& own, std::string_view rest) {
  SHARDWIRE_TRY(opened, current_store(own));
  SHARDWIRE_TRY(found, finish(opened.keys(std::string{trim(rest)})));
  for (const auto& key : found)
    std::cout << printable(key) << '\n';
  return json(found);
}

expected<json> erase(session& own, std::string_view rest) {
  SHARDWIRE_TRY(opened, current_store(own));
  SHARDWIRE_TRY(keys, shell_words(rest));
  SHARDWIRE_TRY(count, finish(opened.erase(keys)));
  std::cout << fmt::format("deleted {} of {}\n", count, keys.size());
  return json(count);
}

} // namespace

std::vector<command> store_commands() {
  return {
      {"store", "[NAME[SLICE] [CAPACITY]]", "Make, use or show a store", use_store},
      {"put", "KEY BUFFER[INDEX]", "Store a copy of a buffer", put},
      {"get", "KEY[INDEX] [GLOB]", "Show a stored value", get},
      {"keys", "[PREFIX]", "List the store's keys", list_keys},
      {"delete", "KEY...", "Delete keys", erase},
  };
}

} // namespace shardwire::repl
