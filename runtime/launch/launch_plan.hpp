#pragma once

#include "shardwire/runtime/keeper/protocol.hpp"
#include "shardwire/runtime/mesh/launch.hpp"

namespace shardwire {

/// A command that starts keepers: one itself, ssh for one, or srun for all.
struct launcher_spec {
  std::string name; ///< For errors.
  std::vector<std::string> arguments;
  keeper_orders orders;
};

struct launch_plan {
  std::vector<launcher_spec> launchers;
  keeper_job job; ///< With one empty address for each keeper.
};

/// Checks all that can be checked before anything starts.
expected<launch_plan> plan_launch(std::string_view mesh, const launch_options& options,
                                  const settings& own);

/// From a SIGTERM until the ranks get SIGKILL.
duration sigterm_grace(const launch_options& options);

/// The `shardwire` command, as `launch_options::keeper_program` describes it.
std::string find_keeper_program(const launch_options& options);

} // namespace shardwire
