#include <iostream>

#include <fmt/ranges.h>

#include "shardwire/base/fail.hpp"
#include "shardwire/cli/repl/session.hpp"

namespace shardwire::repl {
namespace {

using endpoint_list = std::map<std::string, std::vector<std::string>>;

void print_endpoints(const endpoint_list& endpoints) {
  for (const auto& [name, parameters] : endpoints)
    std::cout << printable(fmt::format("  {}({})", name, fmt::join(parameters, ", "))) << '\n';
}

expected<json> list_types(session& own, std::string_view rest) {
  SHARDWIRE_TRY(answers, ask_processes(own, rest, "types"));
  auto all = json::object();
  for (const auto& [rank, types] : answers)
    all.update(types);
  for (const auto& entry : all.items()) {
    std::cout << printable(entry.key()) << '\n';
    print_endpoints(entry.value());
  }
  return all;
}

expected<json> list_actors(session& own, std::string_view rest) {
  SHARDWIRE_TRY(part, own.joined_procs(rest));
  SHARDWIRE_TRY(all, finish(part.list_actors()));
  if (all.empty())
    std::cout << "There are no actors; make some with `new NAME TYPE`.\n";
  for (const auto& one : all) {
    std::cout << printable(fmt::format("{}: {} on rank {}", one.name, one.type,
                                       ranks_text(one.processes)))
              << '\n';
    print_endpoints(one.endpoints);
  }
  return json{};
}

expected<json> make_actors(session& own, std::string_view rest) {
  SHARDWIRE_TRY(named, parse_target(take_word(rest), false));
  auto type = take_word(rest);
  if (type.empty())
    return fail(
        errc::invalid_argument,
        "name the actor and its type, as in `new learner trainer`; `types` lists the types");
  SHARDWIRE_TRY(arguments, parse_value(rest, own.values));
  SHARDWIRE_TRY(part, own.joined_procs(named.selection));
  SHARDWIRE_TRY(made, finish(part.spawn(named.name, type, arguments)));
  std::cout << fmt::format("{}: {} on rank {}\n", named.name, printable(type),
                           ranks_text(made.processes()));
  return json(made);
}

struct message {
  actor_mesh to;
  std::string endpoint;
  json arguments;
};

expected<message> read_message(const session& own, std::string_view rest) {
  SHARDWIRE_TRY(named, parse_target(take_word(rest), true));
  SHARDWIRE_TRY(arguments, parse_value(rest, own.values));
  SHARDWIRE_TRY(actors, own.actors(named));
  return message{actors, named.endpoint, arguments};
}

expected<json> call(session& own, std::string_view rest) {
  SHARDWIRE_TRY(sent, read_message(own, rest));
  SHARDWIRE_TRY(results, finish(sent.to.call(sent.endpoint, sent.arguments)));
  return print_results(sent.to.processes(), results);
}

template <auto Send>
expected<json> call_single(session& own, std::string_view rest) {
  SHARDWIRE_TRY(sent, read_message(own, rest));
  SHARDWIRE_TRY(result, finish((sent.to.*Send)(sent.endpoint, sent.arguments)));
  std::cout << (result.is_null() ? "ok" : show(result)) << '\n';
  return result;
}

expected<json> broadcast(session& own, std::string_view rest) {
  SHARDWIRE_TRY(sent, read_message(own, rest));
  SHARDWIRE_CHECK(finish(sent.to.broadcast(sent.endpoint, sent.arguments)));
  return json{};
}

expected<json> stream(session& own, std::string_view rest) {
  SHARDWIRE_TRY(sent, read_message(own, rest));
  // Printed here, since a terminal that blocks must not block the loop.
  auto arrivals =
      std::make_shared<std::vector<promise<std::pair<int64_t, expected<json>>>>>(sent.to.size());
  auto count = std::make_shared<size_t>(0);
  sent.to
      .stream(sent.endpoint, sent.arguments,
              [=](int64_t rank, const expected<json>& said) {
                (*arrivals)[(*count)++].set(std::pair{rank, said});
              })
      .on_done([=](const expected<void>& ended) {
        if (!ended)
          arrivals->front().set(unexpected{ended.error()});
      });
  call_results results{std::vector<expected<json>>(sent.to.size())};
  for (const auto& next : *arrivals) {
    SHARDWIRE_TRY(arrival, finish(next.get_future()));
    const auto& said = results.by_rank[arrival.first] = arrival.second;
    std::cout << fmt::format("{}: {}", sent.to.processes()[arrival.first],
                             said ? show(*said) : "error: " + printable(said.error().cause))
              << std::endl;
  }
  return results.values().map([](const auto& all) { return json(all); });
}

} // namespace

std::vector<command> actor_commands() {
  constexpr auto usage = "ACTOR[SLICE].ENDPOINT [JSON]";
  return {
      {"types", "[SLICE]", "List the actor types", list_types},
      {"new", "ACTOR[SLICE] TYPE [JSON]", "Make an actor on each rank", make_actors},
      {"actors", "[SLICE]", "List the actors and their endpoints", list_actors},
      {"call", usage, "Call every rank", call},
      {"call_one", usage, "Call one rank", call_single<&actor_mesh::call_one>},
      {"choose", usage, "Call the least busy rank", call_single<&actor_mesh::choose>},
      {"broadcast", usage, "Call every rank without waiting", broadcast},
      {"stream", usage, "Show each answer as it arrives", stream},
  };
}

} // namespace shardwire::repl
