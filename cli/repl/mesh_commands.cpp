#include <iostream>

#include "shardwire/base/fail.hpp"
#include "shardwire/cli/repl/session.hpp"
#include "shardwire/runtime/mesh/mesh_access.hpp"

namespace shardwire::repl {
namespace {

json nothing() {
  return {};
}

json adopt(session& own, const proc_mesh& mesh) {
  own.use(mesh);
  std::cout << fmt::format("{}{}: {} rank{}\n", mesh.name().empty() ? "" : mesh.name() + ", ",
                           to_string(mesh.shape()), mesh.size(), mesh.size() == 1 ? "" : "s");
  return mesh;
}

expected<json> spawn(session& own, std::string_view rest) {
  SHARDWIRE_TRY(arguments, shell_words(rest).and_then(parse_launch));
  auto options = with_default_program(arguments.options);
  options.wait_for_join = true;
  options.on_output = own.output;
  SHARDWIRE_TRY(mesh, finish(spawn_procs(own.wire, arguments.mesh, options)));
  if (!options.detach)
    own.owned.push_back(mesh);
  return adopt(own, mesh);
}

expected<json> attach_mesh(session& own, std::string_view rest) {
  if (rest.starts_with('$')) {
    SHARDWIRE_TRY(value, parse_value(rest, own.values));
    SHARDWIRE_TRY(mesh, proc_mesh::from_json(own.wire, value));
    return adopt(own, mesh_access::whole(mesh_access::directory(mesh)));
  }
  std::string name{rest};
  SHARDWIRE_TRY(record, mesh_files::load(name));
  bool is_followed = std::any_of(own.used.begin(), own.used.end(), [&](const auto& old) {
    return mesh_access::directory(old)->record.id == record.id;
  });
  SHARDWIRE_TRY(mesh, finish(attach(own.wire, name, is_followed ? output_handler{} : own.output)));
  return adopt(own, mesh);
}

expected<json> list_ranks(session& own, std::string_view rest) {
  SHARDWIRE_TRY(part, own.procs(rest));
  SHARDWIRE_CHECK(finish(part.refresh()));
  print_ranks(*own.current, part);
  return json(part.states());
}

expected<json> show_log(session& own, std::string_view rest) {
  SHARDWIRE_TRY(part, own.procs(rest));
  const auto& mesh = *mesh_access::directory(part);
  if (mesh.record.keepers.empty())
    return fail(errc::invalid_argument,
                "another launcher started this mesh, so Shardwire has no logs of it; see that "
                "launcher's output");
  for (auto rank : part.processes()) {
    SHARDWIRE_TRY(said, finish(mesh.calls->ask(mesh.record.keepers[mesh.record.keeper_of(rank)],
                                               keeper_service, "tail", {{"ranks", dims{rank}}})));
    for (const auto& line : said.at(0).at(1))
      print_output({{rank}, false, line});
  }
  return json{};
}

expected<json> locate(session& own, std::string_view rest) {
  SHARDWIRE_TRY(part, own.joined_procs(rest));
  SHARDWIRE_TRY(found, finish(part.locate()));
  std::map<std::string, dims> by_path;
  for (size_t i = 1; i < found.from_first.size(); ++i)
    by_path[fmt::format("{} ({})", found.from_first[i].transport, found.from_first[i].reason)]
        .push_back(part.processes()[i]);
  std::cout << (found.is_direct ? "wholly" : "not wholly") << " within direct access\n";
  for (const auto& [path, ranks] : by_path)
    std::cout << fmt::format("{} reaches {} by {}\n", part.processes().front(), ranks_text(ranks),
                             printable(path));
  return found.is_direct;
}

expected<json> respawn(session& own, std::string_view rest) {
  if (rest.empty())
    return fail(errc::invalid_argument,
                "name the ranks, as in `respawn [dp=1]`; `respawn []` takes all");
  SHARDWIRE_TRY(part, own.procs(rest));
  SHARDWIRE_CHECK(finish(part.respawn()));
  return list_ranks(own, rest);
}

expected<json> stop(session& own, std::string_view rest) {
  SHARDWIRE_TRY(named, parse_target(rest, false));
  if (!named.name.empty() && named.name.find('=') == std::string::npos)
    return own.actors(named)
        .and_then([](const auto& actors) { return finish(actors.stop()); })
        .map(nothing);
  SHARDWIRE_TRY(part, own.procs(rest));
  SHARDWIRE_CHECK(finish(part.stop()));
  if (part.size() == own.current->size())
    own.current.reset();
  return json{};
}

expected<json> top(session& own, std::string_view rest) {
  SHARDWIRE_TRY(part, own.joined_procs(rest));
  return show_top(part, {}, false).map(nothing);
}

} // namespace

std::vector<command> mesh_commands() {
  return {
      {"spawn", "MESH [FLAGS] [-- PROGRAM...]", "Start a mesh", spawn},
      {"attach", "NAME", "Use a mesh that is running", attach_mesh},
      {"meshes", "", "List the named meshes",
       [](session& own, std::string_view) { return print_meshes(own.wire, false).map(nothing); }},
      {"ps", "[SLICE]", "List the ranks", list_ranks},
      {"log", "[SLICE]", "Show each rank's last lines", show_log},
      {"top", "[SLICE]", "Watch traffic, memory and versions", top},
      {"locate", "[SLICE]", "Show how ranks reach each other", locate},
      {"respawn", "SLICE", "Restart ranks and their actors", respawn},
      {"stop", "[ACTOR][SLICE]", "End actors, some ranks, or the mesh", stop},
  };
}

} // namespace shardwire::repl
