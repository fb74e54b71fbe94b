#pragma once

#include "shardwire/transport/verbs/queue_pair.hpp"

namespace shardwire {

/// Connects queue pairs on threads of its own, since on RoCE the kernel waits inside that call
/// until it has resolved the neighbour's address. Lives on the loop.
class pair_connector {
public:
  explicit pair_connector(event_loop& loop) : loop_(loop) {}

  /// `done` runs on the loop, and only if the caller still holds the pair by then.
  void connect(const std::shared_ptr<queue_pair>& pair, const queue_pair_address& other,
               const callback<void>& done, int attempt = 0);

  /// Waits for the calls that have begun, and starts no other.
  void close();

private:
  event_loop& loop_;
  std::atomic<bool> is_closed_ = false;
  worker_pool first_attempts_{8};
  worker_pool later_attempts_{4}; ///< Apart, so that silent neighbours do not keep others waiting.
};

} // namespace shardwire
