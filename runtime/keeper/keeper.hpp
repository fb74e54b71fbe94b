#pragma once

/// ### Stopping a mesh
///
/// `shardwire stop NAME`, or `stop` on a process mesh, sends the ranks SIGTERM, and SIGKILL after a
/// grace period of 30 s in which they can save their work. `--grace SECONDS` sets another period,
/// and `--force` kills them at once, even during an earlier grace period. When `shardwire launch`
/// stops the ranks because one has failed, they get the same 30 s, or its own `--grace`.
///
/// ### When a launcher or a keeper dies
///
/// Unless a mesh is detached, it ends when its launcher ends in any way, SIGKILL included. The
/// keepers then send the ranks SIGTERM, and SIGKILL after 2 s, and kill any processes that the
/// ranks left behind. A keeper that only loses its connection to the launcher waits a minute for it
/// to return.
///
/// If a keeper is killed, its ranks die with it. So do their children, unless those have left their
/// rank's Unix process group.
///
/// ### Signals
///
/// These signals may be sent to `shardwire launch`, or to a keeper for the ranks of its host.
///
/// - SIGUSR1 and SIGUSR2 are passed on to each rank's program, but not to its children, and the
///   mesh keeps running. A program that has no handler for the signal dies of it.
/// - SIGTERM is passed on to each rank's process group, and SIGKILL follows after the launcher's
///   `--grace`. The default is 30 s under Slurm and Kubernetes, and otherwise 2 s.
/// - SIGINT and SIGHUP give the ranks SIGTERM, and SIGKILL after 2 s. They also cut a longer grace
///   period short.
///
/// So `sbatch --signal=USR1@90` warns each rank once, with or without `B:`. After `scancel` or
/// pre-emption, the ranks have Slurm's `KillWait` to save their work. Raise `--grace` if your
/// site's `KillWait` is more than 30 s.
///
/// Depending on a site's settings, Slurm signals either the keeper alone or every process of the
/// step. So that a rank does not get a signal twice, a keeper in a Slurm job has one idle child,
/// named `signal-probe`. The keeper waits half a second, and passes the signal on only if that
/// child has not received it too. A signal that reaches both the launcher and the step, as from
/// `scancel --full`, counts as one if both arrive within 5 s, or within half a second where Slurm
/// signals every process.
///
/// The idle child has the same command line as the keeper. So signal a keeper by its pid, and not
/// with `pkill -f` or `pidof`.

// A keeper knows only its own host. Whatever a launcher knows can be asked of the keepers again,
// which is why a mesh can outlive its launcher. An attached keeper ends when its standard input
// does, because that works through ssh and srun, and also after the launcher got SIGKILL.

#include "shardwire/runtime/keeper/kept_arguments.hpp"
#include "shardwire/runtime/keeper/kept_rank.hpp"
#include "shardwire/runtime/keeper/signal_relay.hpp"

namespace shardwire {

/// The service of a host's keeper. It lives on the loop.
class keeper {
public:
  /// `released` runs when the mesh is detached from its launcher. `probe` is for `signal_relay`.
  keeper(std::shared_ptr<rpc_endpoint> calls, keeper_orders orders, unique_fd probe, task released);

  future<void> ended() const { return ended_.get_future(); }

  /// Stops every rank, and ends within four seconds.
  void hurry();

  /// The launcher has ended, which hurries the ranks unless a scheduler's SIGTERM has ended it.
  void note_end_of_input();

  /// Passes SIGTERM, SIGUSR1 or SIGUSR2 on to the ranks. SIGTERM also ends the mesh.
  void take_signal(int number, signal_source source);

  void reap_children();

private:
  void answer(const rpc_endpoint::call& asked);
  expected<json> answer_rank(const std::string& endpoint, const json& arguments);
  expected<json> start(const rpc_endpoint::call& asked);
  expected<void> open_log(kept_rank& rank);
  void read_log(const rpc_endpoint::call& asked);
  void lose(uint64_t caller);
  void give_up_on_owner();
  void note_change(kept_rank& rank);
  void send_news();
  /// Stops every rank. A later call can only shorten the grace.
  void end(duration grace);
  void end_when_heard();

  keeper_orders orders_;
  keeper_job job_;
  output_log log_;
  kept_rank::surroundings around_;
  task released_;
  std::map<int64_t, kept_rank> ranks_;
  kept_arguments arguments_;
  signal_relay signals_;
  unique_fd log_folder_claim_;
  /// Until when somebody who follows the logs may be about to ask for more.
  std::chrono::steady_clock::time_point followed_until_;
  uint64_t owner_ = 0;
  bool is_detached_ = false;
  bool is_ending_ = false;
  bool is_hurried_ = false;
  bool has_schedulers_grace_ = false; ///< Whether a SIGTERM has come to this process itself.
  int64_t version_ = 1;
  /// For each watcher, its open question, unless it has yet to ask again.
  std::map<uint64_t, std::optional<rpc_endpoint::call>> watchers_;
  std::optional<timer> news_timer_;
  std::optional<timer> owners_grace_;
  /// From when it ends whether or not its ranks have gone and its news has been heard.
  std::chrono::steady_clock::time_point end_by_ = std::chrono::steady_clock::time_point::max();
  timer end_timer_;
  promise<void> ended_;
};

} // namespace shardwire
