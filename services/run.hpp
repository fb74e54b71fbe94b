#pragma once

// Which job this process belongs to, as its launcher tells. docs/launching.md has the rules.

#include <cstdint>
#include <map>
#include <string>

namespace shardwire {

struct run_id {
  /// Equal on all ranks of one job, and different for any other job. Empty if no launcher tells.
  std::string name;
  /// How often the launcher has restarted this process within that job.
  int64_t restarts = 0;

  bool operator==(const run_id&) const = default;

  static void fields(auto& self, auto& visit) { visit(self.name, self.restarts); }
};

/// With a name (the user's `run=`), that name and 0 restarts. Otherwise from the environment.
run_id current_run(const std::string& name = {});

/// For error messages.
std::string to_string(const run_id& run);

namespace detail {

/// The variables that make a mesh the run of the ranks that this process starts.
std::map<std::string, std::string> run_variables_of_mesh(const std::string& mesh_id);

} // namespace detail
} // namespace shardwire
