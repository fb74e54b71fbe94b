#include <iostream>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/cli/repl/session.hpp"

namespace shardwire::repl {
namespace {

expected<json> print_shards(const actor_mesh& ranks) {
  SHARDWIRE_TRY(answers, finish(ranks.call("status")));
  // A rank that was respawned knows only the first plan, and of no loss.
  auto knowledge = [](const expected<json>& one) {
    return one ? 1 + member(*one, "lost_ranks").size() : 0;
  };
  const auto& best = *std::ranges::max_element(answers.by_rank, {}, knowledge);
  SHARDWIRE_CHECK(best);
  const auto& status = *best;
  std::vector<std::vector<std::string>> rows{{"table", "shard", "rank", ""}};
  for (const auto& [table, shards] : member(status, "plan").items())
    for (const auto& one : shards) {
      const auto& lost = member(member(status, "lost_shards"), table);
      rows.push_back({table, to_string(box{one.at("offset"), one.at("shape")}),
                      dump(one.at("rank")),
                      std::find(lost.begin(), lost.end(), one) != lost.end() ? "lost" : ""});
    }
  print_table(rows, "<<><");
  return status;
}

expected<json> create_tables(session& own, std::string_view rest) {
  SHARDWIRE_TRY(named, parse_target(take_word(rest), false));
  SHARDWIRE_TRY(arguments, parse_value(rest, own.values));
  SHARDWIRE_TRY(part, own.joined_procs(named.selection));
  SHARDWIRE_TRY(ranks, finish(part.spawn(named.name, "tables", arguments)));
  auto connected = finish(ranks.call("handle"))
                       .and_then(&call_results::values<json>)
                       .and_then([&](const auto& handles) {
                         return finish(ranks.call("connect", {{"ranks", handles}}));
                       })
                       .and_then(&call_results::check);
  if (connected)
    return print_shards(ranks);
  static_cast<void>(finish(ranks.stop())); // Frees the name for the next try.
  return unexpected{connected.error()};
}

expected<actor_mesh> all_ranks(const session& own, const std::string& name) {
  SHARDWIRE_TRY(named, parse_target(name, false));
  if (!named.selection.empty())
    return fail(errc::invalid_argument,
                "this command works on all ranks of the tables; leave out the slice");
  return own.actors(named);
}

expected<json> show_shards(session& own, std::string_view rest) {
  return all_ranks(own, take_word(rest)).and_then(print_shards);
}

expected<json> replan(session& own, std::string_view rest) {
  SHARDWIRE_TRY(ranks, all_ranks(own, take_word(rest)));
  SHARDWIRE_TRY(plan, parse_value(rest, own.values));
  SHARDWIRE_TRY(reports, finish(ranks.call("reshard", {{"plan", plan}}))
                             .and_then(&call_results::values<reshard_report>));
  std::vector<std::vector<std::string>> rows{
      {"rank", "moved", "copied", "kept", "offloaded", "peak on device"}};
  for (const auto& one : reports)
    rows.push_back({std::to_string(rows.size() - 1), format_bytes(one.moved.useful_bytes),
                    format_bytes(one.copied_bytes), format_bytes(one.kept_bytes),
                    format_bytes(one.offloaded_bytes), format_bytes(one.peak_device_bytes)});
  print_table(rows);
  return json(reports);
}

} // namespace

std::vector<command> table_commands() {
  return {
      {"tables", "NAME[SLICE] JSON", "Make embedding tables", create_tables},
      {"replan", "NAME PLAN", "Reshard the tables", replan},
      {"shards", "NAME", "Show which rank holds which shard", show_shards},
  };
}

} // namespace shardwire::repl
