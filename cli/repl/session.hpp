#pragma once

#include <span>

#include "shardwire/cli/mesh/mesh_commands.hpp"
#include "shardwire/cli/own_runtime.hpp"
#include "shardwire/cli/repl/syntax.hpp"

namespace shardwire::repl {

/// What the REPL knows between two lines.
struct session {
  /// The current mesh, or a slice of it written with or without brackets.
  expected<proc_mesh> procs(std::string_view selection = {}) const;

  /// The same, once those of its ranks that are starting have joined.
  expected<proc_mesh> joined_procs(std::string_view selection = {}) const;

  expected<actor_mesh> actors(const target& named) const;

  /// Makes it the current mesh, and reports its ranks' ends from then on.
  void use(const proc_mesh& mesh);

  runtime_ref wire;
  settings options;
  output_handler output;
  std::optional<proc_mesh> current;
  std::vector<proc_mesh> used;
  std::vector<proc_mesh> owned; ///< Those that end with the REPL.
  std::optional<store> current_store;
  variables values;
  bool is_over = false;
};

struct command {
  std::string_view name;
  std::string_view usage;
  std::string_view help; ///< A summary. The rest is in repl_help.hpp.
  /// Prints what it has to show, and gives the value for `NAME = COMMAND`.
  expected<json> (*run)(session&, std::string_view rest);
};

std::vector<command> mesh_commands();
std::vector<command> actor_commands();
std::vector<command> tensor_commands();
std::vector<command> table_commands();
std::vector<command> store_commands();

/// Takes `$VARIABLE` or `RANK:NAME`, with or without a slice.
expected<handle> find_buffer(const session& own, std::string_view text);

/// Prints each rank's answer, and folds equal ones. Gives one rank's value, or a list for several.
expected<json> print_results(const dims& ranks, const call_results& results);

/// Asks each process of a slice. Ranks that do not answer are reported and left out.
expected<std::map<int64_t, json>> ask_processes(const session& own, std::string_view selection,
                                                const std::string& question);

} // namespace shardwire::repl
