// `shardwire ps` and `shardwire stop`.

#include <iostream>
#include <set>

#include <fmt/format.h>

#include "shardwire/base/fail.hpp"
#include "shardwire/cli/mesh/mesh_commands.hpp"
#include "shardwire/cli/own_runtime.hpp"
#include "shardwire/runtime/mesh/mesh_record.hpp"

namespace shardwire {
namespace {

/// Such as "7 running, 1 failed".
std::string census(const std::vector<rank_state>& states) {
  std::map<rank_phase, int64_t> counts;
  for (const auto& one : states)
    ++counts[one.phase];
  std::string text;
  for (auto [phase, count] : counts)
    text += fmt::format("{}{} {}", text.empty() ? "" : ", ", count, to_string(phase));
  return text;
}

json summary_of(const std::string& name, const expected<proc_mesh>& procs) {
  if (!procs)
    return {{"name", name},
            {"mesh", mesh_files::load(name)
                         .map([](const auto& record) { return to_string(record.shape); })
                         .value_or("")},
            {"state", procs.error().code == errc::not_found
                          ? "ended"
                          : "out of reach: " + to_string(procs.error())},
            {"ranks", json::array()}};
  auto states = procs->states();
  return {{"name", name}, {"mesh", procs->shape()}, {"state", census(states)}, {"ranks", states}};
}

} // namespace

expected<void> print_meshes(const runtime_ref& wire, bool as_json) {
  std::map<std::string, future<proc_mesh>> pending;
  for (const auto& name : mesh_names())
    pending.emplace(name, attach(wire, name));
  auto all = json::array();
  std::vector<std::vector<std::string>> rows{{"name", "mesh", "hosts", "state"}};
  for (const auto& [name, procs] : pending) {
    auto one = summary_of(name, finish(procs));
    std::set<std::string> hosts;
    for (const auto& rank : one["ranks"])
      hosts.insert(rank["host"].get<std::string>());
    rows.push_back({name, one["mesh"],
                    hosts.size() == 1 ? *hosts.begin() : std::to_string(hosts.size()),
                    one["state"]});
    all.push_back(std::move(one));
  }
  if (as_json)
    std::cout << dump({{"meshes", all}}) << '\n';
  else if (all.empty())
    std::cout << "There is no named mesh; launch one with --name.\n";
  else
    print_table(rows, "<<<<");
  return {};
}

void print_ranks(const proc_mesh& whole, const proc_mesh& part) {
  std::vector<std::vector<std::string>> rows{
      {"rank", "coordinates", "host", "pid", "restarts", "state"}};
  for (const auto& one : part.states()) {
    auto state = one.describe();
    rows.push_back({std::to_string(one.rank), coordinates_text(whole.shape(), one.rank), one.host,
                    one.pid > 0 ? std::to_string(one.pid) : "-", std::to_string(one.generation),
                    state.starts_with("is ") ? state.substr(3) : state});
  }
  print_table(rows, "><<>><");
}

expected<void> run_ps(const std::string& name, const settings& options, bool as_json) {
  SHARDWIRE_TRY(wire, start_own_runtime(options));
  if (name.empty())
    return print_meshes(*wire, as_json);
  SHARDWIRE_TRY(procs, finish(attach(*wire, name)));
  if (as_json)
    std::cout << dump(summary_of(name, procs)) << '\n';
  else
    print_ranks(procs, procs);
  return {};
}

expected<void> run_stop(const std::string& name, duration grace, const settings& options,
                        bool as_json) {
  SHARDWIRE_TRY(record, mesh_files::load(name));
  SHARDWIRE_TRY(wire, start_own_runtime(options));
  auto procs = finish(attach(*wire, name));
  if (!procs && procs.error().code == errc::not_found)
    mesh_files::remove(record);
  else
    SHARDWIRE_CHECK(procs.and_then([&](const auto& found) { return finish(found.stop(grace)); }));
  std::cout << (as_json ? dump({{"stopped", name}}) : name + " has ended") << '\n';
  return {};
}

} // namespace shardwire
