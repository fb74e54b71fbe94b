#pragma once

/// A launcher runs one program once for each rank of a mesh.
/// `shardwire launch --mesh gpus=8 -- ./trainer --lr 0.1` starts eight processes on this host, and
/// `spawn_procs` does the same from Python or C++. With `--on ssh` or `--on slurm`, the ranks run
/// on other hosts. This page names the command's flags; `spawn_procs` has options with the same
/// meanings.
///
/// Any program can be a rank. One that joins the mesh, by calling `serve_mesh` or `join_mesh`, can
/// also host actors and receive messages. `python -m shardwire.rank` is such a program, for Python
/// actors. If the command is given no program, the ranks hold tensors for the REPL.
///
/// Each host runs one extra process, the **keeper**. It is the parent of that host's ranks: it
/// starts them, watches them, restarts them and collects their output. It takes no part in calls or
/// transfers.
///
/// - Each host gets an equal number of consecutive ranks, at most 1,024. If the first dimension is
///   named `hosts` or `nodes`, its size must equal the number of hosts.
/// - Other hosts need `shardwire` and the program at the same paths as this one.
///   `SHARDWIRE_PROGRAM` names another path for `shardwire`.
/// - The program's arguments reach the ranks unchanged, because no shell sees them.
/// - The ranks start in the launcher's working folder. A host that has no such folder says so, and
///   uses its default one.
/// - Ranks know each other by a random identity and not by a host name, and each host chooses its
///   own addresses.
///
/// `shardwire launch` exits with status 0 if every rank finished or was stopped, 1 if one failed,
/// and 2 for a bad argument.

// The folders of runtime/:
// - mesh/ has the public types, and a directory of each rank's address and state.
// - calls/ has ordered calls, the tree that spreads them, bounded queues and pings.
// - keeper/ is the keeper, which also holds its ranks' output and their constructors' arguments.
// - member/ is a rank's side: joining, and the CAF actors that run users' classes.
// - launch/ starts keepers, on this host or through ssh or srun.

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
