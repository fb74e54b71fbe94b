#pragma once

#include <string>
#include <vector>

#include "shardwire/net/peer.hpp"

namespace shardwire {

struct lease_figures {
  peer_id holder;
  int64_t version = 0;
  double seconds = 0; ///< Since it was granted.
};

/// One publisher or subscriber.
struct party_figures {
  bool is_publisher = false;
  std::string name;     ///< A publisher's, or else its id.
  int64_t version = -1; ///< The last that it has published, or the one that it holds. -1 for none.
  /// How many versions a subscriber is behind its sources, or a publisher's slowest reader behind
  /// it. -1 if that is not known.
  int64_t lag = -1;
  double versions_per_minute = 0;
  double pull_bytes_per_second = 0;  ///< Of a subscriber's last pull that moved any.
  std::vector<lease_figures> leases; ///< At a subscriber, those of the readers that it relays to.
};

/// What the publishers and subscribers of one process add up to.
struct sync_figures {
  int64_t leases = 0;
  int64_t revoked_leases = 0;
  int64_t failed_pulls = 0;
  std::vector<int64_t> offered;
  std::vector<int64_t> held;
  std::vector<party_figures> parties;
};

} // namespace shardwire
