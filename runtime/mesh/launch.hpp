#pragma once

/// Starts a mesh of processes, or finds one that is running. `shardwire launch` does the same from
/// a shell.
///
/// Each host of a mesh runs one extra process, the keeper, which starts that host's ranks, watches
/// them and collects their output. The page "Launchers" has the rules: what the ranks are told,
/// where they listen, and how they end.
///
/// Any thread may call these functions, also several at once.

#include "shardwire/runtime/mesh/mesh.hpp"

namespace shardwire {

/// A line of output, which one or several ranks wrote.
struct output_line {
  /// The ranks that wrote it, in rising order. Empty for a line from ssh, srun or a keeper.
  dims ranks;
  /// Whether it went to standard error.
  bool is_error = false;
  /// The line, without its newline.
  std::string text;
  /// How many times each of those ranks wrote it.
  int64_t repeats = 1;
};

/// Formats a line with its ranks, such as "[0-3] loading (x2)".
std::string to_string(const output_line& line);

/// Receives the ranks' output, one line at a time, on a thread that does nothing else. It must not
/// throw. It may block; but if it is the launcher's handler and the mesh is not detached, the
/// ranks' own writes block too once their keeper holds 1 MiB.
using output_handler = std::function<void(const output_line&)>;

/// The default handler, which writes the line to this process's standard output or standard error.
/// On a terminal, it escapes control characters other than tabs and colours.
void print_output(const output_line& line);

/// How the processes of a mesh are started.
enum class launcher : uint8_t {
  /// On this host.
  local,
  /// Through ssh, on `launch_options::hosts`.
  ssh,
  /// Through srun, in the current Slurm job or in a new one.
  slurm
};

/// What `spawn_procs` runs, where, and how it supervises the ranks.
struct launch_options {
  /// The program that each rank runs, followed by its arguments. If empty, the ranks run this same
  /// program with no arguments, whose `main` must then check `was_spawned`.
  std::vector<std::string> program;
  /// Where the ranks run.
  launcher on = launcher::local;
  /// For ssh only, which needs them: the hosts, as ssh takes them. It must be able to log in
  /// without a prompt. Each host gets an equal number of consecutive ranks.
  std::vector<std::string> hosts;
  /// For Slurm only: the number of nodes. 0 means the size of the first dimension if that is named
  /// "hosts" or "nodes", and otherwise 1.
  int64_t nodes = 0;
  /// More arguments for ssh or srun, such as "--partition=gpu".
  std::vector<std::string> launcher_arguments;
  /// Variables to set for the ranks. Over ssh, these and Shardwire's settings are all that the
  /// ranks get from this process. `SHARDWIRE_TOKEN` is refused, because they get this runtime's
  /// token.
  std::map<std::string, std::string> environment;
  /// A name by which `attach`, `shardwire ps` and the REPL find the mesh. It has up to 100 letters,
  /// digits and "_-.", and does not begin with "-" or ".". Empty means no name.
  std::string name;
  /// Whether the mesh keeps running after this runtime has ended. A detached mesh needs a name.
  bool detach = false;
  /// How many times each rank is restarted automatically after it has failed.
  int64_t restarts = 0;
  /// The pause before a rank's first restart. It doubles with each further failure, up to 30 s.
  duration backoff = std::chrono::milliseconds{250};
  /// A folder on each rank's own host, in which its output is also written to `rank-N.log`. If
  /// empty, a named mesh uses `~/.local/state/shardwire/logs/NAME`, and other meshes write no logs.
  std::string log_folder;
  /// Receives what the ranks write. An empty handler discards it.
  output_handler on_output = print_output;
  /// Whether equal lines that arrive within 0.1 s are merged into one `output_line`.
  bool fold = true;
  /// Whether the ranks get the variables of `torch.distributed`: `RANK`, `WORLD_SIZE`,
  /// `LOCAL_RANK`, `LOCAL_WORLD_SIZE`, `MASTER_ADDR` and `MASTER_PORT`.
  bool torch_env = true;
  /// How ranks are pinned to cores. "auto" gives each rank a share of the cores near its GPU, and
  /// pins nothing on a host with no GPU. "cores" divides the cores on such a host too. "none" pins
  /// nothing.
  std::string bind = "auto";
  /// Whether `spawn_procs` waits until every rank has joined. Set it to false for a program that
  /// calls neither `serve_mesh` nor `join_mesh`.
  bool wait_for_join = true;
  /// How long to wait for the hosts to answer, and then again for the ranks to join. Time in
  /// Slurm's queue does not count.
  duration start_timeout = std::chrono::minutes{2};
  /// The path of the `shardwire` command on each host, which runs the keeper. If empty, it is
  /// `SHARDWIRE_PROGRAM`, or else the command beside this program, or else the one in `PATH`.
  std::string keeper_program;
  /// How long the ranks have between SIGTERM and SIGKILL when a keeper gets SIGTERM, as it does
  /// from a scheduler. The default is 30 s under Slurm and Kubernetes, and otherwise 2 s. The most
  /// is 24 hours.
  std::optional<duration> grace;
};

/// Starts one process for each rank of `mesh`, such as "hosts=2,gpus=8". If any fails to start, the
/// others are ended too. Unless the mesh is detached, its processes end at `proc_mesh::stop`, with
/// the runtime, or with this process. Cancelling the future before it is done ends them too.
///
/// Fails with:
///
/// - `errc::invalid_argument` if the shape or an option is invalid, the name is in use, or the
///   program cannot be run;
/// - `errc::peer_lost` if ssh, srun or a keeper exits early, or a rank ends before all have joined;
/// - `errc::deadline` if a host does not answer, or a rank does not join, within `start_timeout`;
/// - `errc::limit` if no more processes, threads or file descriptors can be had;
/// - `errc::io` if the name cannot be recorded in the state folder.
future<proc_mesh> spawn_procs(const runtime_ref& runtime, std::string_view mesh,
                              launch_options options = {});

/// Finds a running mesh by its `name`, which it reads from a file before it returns. `on_output`,
/// if given, receives what the ranks write from then on, unless another launcher started them. The
/// mesh does not end with this runtime.
///
/// Fails with `errc::invalid_argument` if no mesh has that name, `errc::not_found` if the mesh has
/// ended, `errc::io` if its file cannot be read, and with the error of the connection, such as
/// `errc::peer_lost` or `errc::auth`, if no part of the mesh answers.
future<proc_mesh> attach(const runtime_ref& runtime, const std::string& name,
                         output_handler on_output = {});

/// The names of this user's meshes, sorted. It only lists the state folder, so some of those meshes
/// may have ended.
std::vector<std::string> mesh_names();

} // namespace shardwire
