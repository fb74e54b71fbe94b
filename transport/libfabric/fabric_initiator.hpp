#pragma once

#include <set>

#include "shardwire/transport/libfabric/fabric_endpoint.hpp"

namespace shardwire {

class fabric_queue;

/// The endpoint through which one rail posts to all peers, since a NIC has too few for one each. It
/// lives on the loop, for as long as a queue uses it.
///
/// libfabric cannot take back a read or a write, except by closing its endpoint. So a queue that
/// has to stop retires the endpoint. The other queues finish what they have posted there, and go on
/// with a new one. It closes when they have all left, or after half a second.
class fabric_initiator : public std::enable_shared_from_this<fabric_initiator> {
public:
  static expected<std::shared_ptr<fabric_initiator>> open(event_loop& loop,
                                                          const std::shared_ptr<fabric_rail>& rail);

  explicit fabric_initiator(event_loop& loop) : loop_(loop) {}

  const fabric_endpoint& endpoint() const { return poller_->endpoint(); }
  void poll_soon() { poller_->poll_soon(); }

  bool is_retired() const { return static_cast<bool>(closing_); }
  void retire();
  void close();

  std::set<fabric_queue*> queues;
  /// Those that have something to post, or to report, after the next look at the completions.
  std::set<fabric_queue*> due;
  int64_t posted = 0; ///< Requests, of all queues.

private:
  bool after_turn();

  event_loop& loop_;
  std::shared_ptr<endpoint_poller> poller_;
  timer closing_;
  bool has_drained_ = false;
};

} // namespace shardwire
