#pragma once

#include <map>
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
  /// `closing` closes a retired endpoint, which can take EFA and Slingshot seconds.
  static expected<std::shared_ptr<fabric_initiator>> open(event_loop& loop, worker_pool& closing,
                                                          const std::shared_ptr<fabric_rail>& rail);

  fabric_initiator(event_loop& loop, worker_pool& closing) : loop_(loop), closer_(closing) {}

  // These two are for one that has not been retired.
  fid_ep* handle() const { return endpoint_->handle.get(); }
  /// `FI_ADDR_NOTAVAIL` if the provider refuses the address.
  fi_addr_t peer_at(const std::string& address);

  void poll_soon();

  bool is_retired() const { return static_cast<bool>(closing_); }
  void retire();

  /// Only once the pool has been joined.
  void close_at_once();

  std::set<fabric_queue*> queues;
  /// Those that have something to post, or to report, after the next look at the completions.
  std::set<fabric_queue*> due;
  int64_t posted = 0; ///< Requests, of all queues.

private:
  bool after_turn();
  void stop_polling();
  void close();
  void tell_queues();

  event_loop& loop_;
  worker_pool& closer_;
  std::shared_ptr<fabric_endpoint> endpoint_;
  std::shared_ptr<endpoint_poller> poller_;
  /// None is ever removed: EFA would then wait for a handshake that its peer does not repeat.
  std::map<std::string, fi_addr_t> peers_;
  timer closing_;
  bool has_drained_ = false;
};

} // namespace shardwire
