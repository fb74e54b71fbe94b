#pragma once

#include "shardwire/cli/commands.hpp"
#include "shardwire/runtime/mesh/launch.hpp"

namespace shardwire {

struct launch_arguments {
  std::string mesh;
  launch_options options;
  bool stops_on_failure = true;
};

struct top_arguments {
  std::string name;
  double interval = 1;
  bool once = false;
  bool prometheus = false;
};

struct logs_arguments {
  std::string name;
  std::string ranks; ///< Such as "0,4-7". Empty: all.
  int64_t tail = -1; ///< -1: every line.
  bool follows = false;
};

expected<void> run_logs(const logs_arguments& arguments, const settings& options, bool as_json);
expected<void> run_launch(launch_arguments arguments, const settings& options, bool as_json);
expected<void> run_ps(const std::string& name, const settings& options, bool as_json);
expected<void> run_stop(const std::string& name, duration grace, const settings& options,
                        bool as_json);
expected<void> run_top(const top_arguments& arguments, const settings& options, bool as_json);
expected<void> run_repl(const std::string& name, const settings& options, bool as_json);

/// The command line's flags, for the REPL. `launch` has the mesh as its first word there.
expected<launch_arguments> parse_launch(std::vector<std::string> words);
expected<reshard_arguments> parse_reshard(std::vector<std::string> words);

/// With no program, the ranks have only the built-in actor type, and are waited for.
launch_options with_default_program(launch_options options);

/// Such as "rank 3 (dp=1,tp=1) on node7 was killed by SIGKILL".
std::string rank_news(const mesh_shape& shape, const rank_state& state);

expected<void> print_meshes(const runtime_ref& wire, bool as_json);
void print_ranks(const proc_mesh& whole, const proc_mesh& part);
expected<void> show_top(const proc_mesh& procs, const top_arguments& arguments, bool as_json);

} // namespace shardwire
