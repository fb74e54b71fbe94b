#pragma once

// Starting meshes, and finding them again.

#include "shardwire/runtime/mesh/mesh.hpp"

namespace shardwire {

/// A line that some ranks wrote, each `repeats` times.
struct output_line {
  dims ranks; ///< Empty for a launcher's own, such as srun's.
  bool is_error = false;
  std::string text;
  int64_t repeats = 1;
};

/// Such as "[0-3] loading (x2)".
std::string to_string(const output_line& line);

/// Runs on a thread of its own. While it blocks, an attached mesh's ranks come to wait for it.
using output_handler = std::function<void(const output_line&)>;

/// To this process's standard output or standard error. On a terminal, control characters other
/// than tabs and colours are escaped.
void print_output(const output_line& line);

enum class launcher : uint8_t { local, ssh, slurm };

struct launch_options {
  /// With its arguments. Empty: this program, which must then test `was_spawned`.
  std::vector<std::string> program;
  launcher on = launcher::local;
  /// For ssh: as it takes them. Each gets an equal run of neighbouring ranks.
  std::vector<std::string> hosts;
  /// For Slurm. 0: the size of a first dimension named "hosts" or "nodes", or else 1.
  int64_t nodes = 0;
  /// For ssh or srun, such as "--partition=gpu".
  std::vector<std::string> launcher_arguments;
  std::map<std::string, std::string> environment;
  /// For `attach`, `ps` and the REPL.
  std::string name;
  /// Whether the mesh outlives this runtime. It needs a name.
  bool detach = false;
  /// How often each rank is started again after it failed. The pause doubles, up to 30 s.
  int64_t restarts = 0;
  duration backoff = std::chrono::milliseconds{250};
  /// Gets rank-N.log, on each rank's own host. A named mesh's default is logs/NAME in that
  /// host's state folder.
  std::string log_folder;
  /// May be empty. Equal lines that come within 0.1 s are one, unless `fold` is false.
  output_handler on_output = print_output;
  bool fold = true;
  /// Sets RANK, WORLD_SIZE, LOCAL_RANK, LOCAL_WORLD_SIZE, MASTER_ADDR and MASTER_PORT.
  bool torch_env = true;
  /// "auto" binds each rank to cores near its GPU, "cores" divides them with no GPU too; or "none".
  std::string bind = "auto";
  /// False for a program that never calls `join_mesh`.
  bool wait_for_join = true;
  /// For hosts to answer, and again for ranks to join. Time in Slurm's queue does not count.
  duration start_timeout = std::chrono::minutes{2};
  /// The `shardwire` command on each host. Empty: SHARDWIRE_PROGRAM, the one beside this program,
  /// or the one in PATH.
  std::string keeper_program;
  /// From a SIGTERM to a keeper, as Slurm sends it, until its ranks get SIGKILL. The default is 30
  /// s under Slurm and Kubernetes, and otherwise 2 s.
  std::optional<duration> grace;
};

/// Starts one process for each rank of `mesh`, such as "hosts=2,gpus=8", or none. Unless detached,
/// they end at `stop`, with the runtime, or with this process. Cancelling ends them too.
future<proc_mesh> spawn_procs(const runtime_ref& runtime, std::string_view mesh,
                              launch_options options = {});

/// Finds a mesh by its name. `on_output` gets what its ranks write from then on.
future<proc_mesh> attach(const runtime_ref& runtime, const std::string& name,
                         output_handler on_output = {});

/// This user's named meshes, some of which may have ended.
std::vector<std::string> mesh_names();

} // namespace shardwire
