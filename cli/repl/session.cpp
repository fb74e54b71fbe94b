#include "shardwire/cli/repl/session.hpp"

#include <iostream>

#include "shardwire/base/fail.hpp"
#include "shardwire/runtime/mesh/mesh_access.hpp"

namespace shardwire::repl {

expected<proc_mesh> session::procs(std::string_view selection) const {
  if (!current)
    return fail(errc::invalid_argument,
                "there is no mesh yet; `spawn gpus=2` or `attach NAME` first");
  if (selection.starts_with('[') && selection.ends_with(']'))
    selection = selection.substr(1, selection.size() - 2);
  return current->slice(selection);
}

expected<proc_mesh> session::joined_procs(std::string_view selection) const {
  SHARDWIRE_TRY(part, procs(selection));
  auto each = part.flatten("rank").value();
  auto deadline = std::chrono::steady_clock::now() + options.connect_timeout;
  auto states = part.states();
  for (int64_t i = 0; i < part.size() && check_interrupt(); ++i)
    if (states[i].phase == rank_phase::running &&
        !states[i].address) // If it never does, the call says so.
      static_cast<void>(
          finish(each.slice("rank", i)->ready(deadline - std::chrono::steady_clock::now())));
  return part;
}

expected<actor_mesh> session::actors(const target& named) const {
  SHARDWIRE_TRY(all, procs());
  auto found = finish(all.actors(named.name));
  return found.and_then([&](const actor_mesh& whole) {
    static_cast<void>(joined_procs());
    return whole.slice(named.selection);
  });
}

void session::use(const proc_mesh& mesh) {
  current = mesh;
  auto is_same = [&](const auto& old) {
    return mesh_access::directory(old) == mesh_access::directory(mesh);
  };
  if (std::any_of(used.begin(), used.end(), is_same))
    return;
  used.push_back(mesh);
  mesh.on_change([say = output, shape = mesh.shape()](const rank_state& news) {
    if (!news.failed_broadcast && news.phase != rank_phase::running &&
        news.phase != rank_phase::stopped)
      say({{}, true, printable(rank_news(shape, news))});
  });
}

expected<json> print_results(const dims& ranks, const call_results& results) {
  std::vector<std::pair<std::string, dims>> groups;
  auto values = json::array();
  int64_t failures = 0;
  for (size_t i = 0; i < ranks.size(); ++i) {
    const auto& one = results.by_rank[i];
    failures += one ? 0 : 1;
    values.push_back(one.value_or(json{}));
    auto text = !one             ? "error: " + printable(one.error().cause)
                : one->is_null() ? "ok"
                                 : show(*one);
    auto equal = std::find_if(groups.begin(), groups.end(),
                              [&](const auto& group) { return group.first == text; });
    (equal != groups.end() ? *equal : groups.emplace_back(text, dims{})).second.push_back(ranks[i]);
  }
  if (failures > 0 && groups.size() == 1)
    return unexpected{error{results.check().error().code, results.check().error().cause,
                            "rank " + ranks_text(ranks)}};
  for (const auto& [text, group] : groups)
    std::cout << fmt::format("{}: {}\n", ranks_text(group), text);
  if (failures > 0)
    return fail(errc::actor, "{} of {} ranks failed; see their answers above", failures,
                ranks.size());
  return ranks.size() == 1 ? values[0] : values;
}

expected<std::map<int64_t, json>> ask_processes(const session& own, std::string_view selection,
                                                const std::string& question) {
  SHARDWIRE_TRY(part, own.joined_procs(selection));
  SHARDWIRE_TRY(results, finish(mesh_access::services(part).call(question)));
  std::map<int64_t, json> answers;
  for (size_t i = 0; i < results.by_rank.size(); ++i)
    if (results.by_rank[i])
      answers[part.processes()[i]] = *results.by_rank[i];
  if (answers.empty())
    return unexpected{results.check().error()};
  for (const auto& one : results.by_rank)
    if (!one)
      std::cout << printable(to_string(one.error())) << '\n';
  return answers;
}

} // namespace shardwire::repl
