#pragma once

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
