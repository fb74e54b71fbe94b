#pragma once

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
