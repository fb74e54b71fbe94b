#pragma once

/// Each rank is in one of these phases, which a process mesh reports through `states` and
/// `on_change`, and which `shardwire ps NAME` prints.
///
/// - `running`: The process is alive. It may be busy for any length of time, because one of
///   Shardwire's own threads answers pings.
/// - `frozen`: It has joined the mesh, and has answered no ping for the setting `frozen_after`. In
///   a mesh with no keepers, a rank that cannot be reached is frozen too. Calls to it fail with a
///   deadline error. It is not killed, and may recover.
/// - `restarting`: It has failed, and will be started again after a pause.
/// - `finished`: It exited with status 0.
/// - `failed`: It exited with another status or was killed, and has no restarts left.
/// - `stopped`: It ended after it was told to stop.
/// - `lost`: Its host's keeper cannot be reached, or it has ended and nobody knows how.
///
/// For a rank that has ended, the state also has its exit status or signal, its last 20 lines of
/// output, and any uncaught C++ or Python exception, which is read from its standard error.
///
/// Calls to a rank that dies fail at once, with the reason. The other ranks can still be called,
/// alone or as a slice. If a keeper freezes, its ranks show as `lost` until it answers again, but
/// calls to them still work.
///
/// ### Restarts
///
/// `respawn` on a mesh or a slice kills its processes if they are alive, and starts them again.
///
/// With `--restarts N`, a rank that fails is started again automatically, up to N times. The pause
/// before a restart begins at `--backoff` (0.25 s by default) and doubles with each failure, up to
/// 30 s. It returns to its first value once the rank has run for a minute.
///
/// Either way, the new process creates its actors again from their original arguments. Their
/// earlier state is gone, and the handles that they gave out are stale. An actor can tell that it
/// was restarted from the `generation` in its context. Meshes that other processes hold stay valid.

#include "shardwire/runtime/keeper/rank_output.hpp"
#include "shardwire/runtime/process_group.hpp"

namespace shardwire {

/// One rank through all of its lives. It lives on its keeper's loop.
class kept_rank {
public:
  struct surroundings {
    std::shared_ptr<rpc_endpoint> calls;
    output_log& log;
    const keeper_job& job;
    std::string token;
    std::function<void(kept_rank&)> changed;
  };

  kept_rank(const surroundings& around, rank_state first, process_spec spec)
      : around_(around), state_(std::move(first)), spec_(std::move(spec)) {}

  log_file& log() { return log_file_; }
  const rank_state& state() const { return state_; }
  bool has_process() const { return has_process_; }
  bool is_logged() const { return log_file_.is_written(); }
  std::vector<std::string> last_lines() const;

  expected<void> start();

  /// Gives the generation that the new process will have.
  int64_t respawn();

  /// SIGTERM, and SIGKILL after `grace`. A later call can only bring that forward.
  void stop(duration grace);

  /// The same, but SIGTERM is left to `pass_on`.
  void stop_unsignalled(duration grace);

  /// Gives the rank a signal that was meant for the mesh. SIGTERM goes to its process group, as
  /// from `stop`. Others go to its program alone, since they would kill workers that do not expect
  /// them.
  void pass_on(int number) const;

  /// Reaps the process, which has ended.
  void bury();

  expected<void> check_joining(int64_t generation) const;
  void join(const peer_id& address);

  json actors = json::array(); ///< What to make again after a restart, oldest first.
  int64_t version = 1;         ///< The keeper's, at the last change.

private:
  enum class wish : uint8_t { run, respawn, stop };

  void restart();
  void signal(int number) const;

  const surroundings& around_;
  rank_state state_;
  process_spec spec_;
  log_file log_file_;
  std::array<unique_fd, 2> group_guard_;
  std::shared_ptr<rank_output> output_;
  std::chrono::steady_clock::time_point started_;
  std::chrono::steady_clock::time_point kill_at_; ///< While it is being stopped.
  wish wish_ = wish::run;
  bool has_process_ = false;
  bool is_joined_ = false;
  int64_t restarts_ = 0;
  int quick_failures_ = 0;
  timer next_step_;
};

} // namespace shardwire
