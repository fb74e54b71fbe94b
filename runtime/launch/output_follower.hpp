#pragma once

/// The launcher prints each line that a rank writes, after that rank's number. Equal lines that
/// arrive within 0.1 s are merged into one, such as `[0-3] loading (x2)`, unless `--no-fold` is
/// given.
///
/// On a terminal, control characters other than tabs and colours are escaped, so that a rank cannot
/// garble the screen. A line that redraws itself with carriage returns, such as a progress bar, is
/// shown as it was last drawn. Pipes and files get the bytes unchanged.
///
/// Output is never dropped while a launcher is attached. If whatever reads the launcher's output
/// stalls, the ranks' writes block once their keeper holds 1 MiB.
///
/// If a rank prints the token, the output and the log show `[token]` instead. A token of fewer than
/// 8 characters is hidden only where it is a whole word.

#include "shardwire/runtime/mesh/launch.hpp"
#include "shardwire/runtime/mesh/mesh_host.hpp"

namespace shardwire {

/// Brings the ranks' output from their keepers to a handler, on a thread of its own. Thread-safe.
class output_follower final : public mesh_host::component {
public:
  output_follower(std::shared_ptr<rpc_endpoint> calls, output_handler handler, bool folds);
  ~output_follower() override { finish_closing(); }

  /// From line `first` on: 0 for the launcher, or -1 for the next one. Call it once.
  void follow(const std::vector<peer_id>& keepers, int64_t first);
  void add(rank_line line);

  /// Done when the handler has had what has come, however long that takes.
  future<void> drain();

  void begin_closing() override {}

  /// Hands over what has come. It waits for the handler for as long as that makes progress.
  void finish_closing() override;
  bool is_over() const override;

  struct state;

private:
  std::shared_ptr<state> state_;
  std::thread thread_;
};

} // namespace shardwire
