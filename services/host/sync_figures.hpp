#pragma once

#include <string>
#include <vector>

#include "shardwire/net/peer.hpp"

namespace shardwire {

/// One lease that a reader holds on a version.
struct lease_figures {
  /// The address of the reader's runtime.
  peer_id holder;
  /// The leased version.
  int64_t version = 0;
  /// The time since the lease was granted.
  double seconds = 0;
};

/// The metrics of one publisher or subscriber.
struct party_figures {
  /// True for a publisher, and false for a subscriber.
  bool is_publisher = false;
  /// A publisher's option `name`, or else its random id in hexadecimal.
  std::string name;
  /// The last version that a publisher published, or the one that a subscriber holds. -1 for none.
  int64_t version = -1;
  /// How many versions a subscriber is behind its sources, or a publisher's slowest reader is
  /// behind the publisher. -1 if that is not known.
  int64_t lag = -1;
  /// How fast it has recently published or taken versions.
  double versions_per_minute = 0;
  /// The speed of a subscriber's last pull that moved any bytes.
  double pull_bytes_per_second = 0;
  /// The leases that it has granted. At a subscriber, these belong to the readers that it relays
  /// to.
  std::vector<lease_figures> leases;
};

/// Internal. The sums over the publishers and subscribers of one process.
struct sync_figures {
  int64_t leases = 0;
  int64_t revoked_leases = 0;
  int64_t failed_pulls = 0;
  std::vector<int64_t> offered;
  std::vector<int64_t> held;
  std::vector<party_figures> parties;
};

} // namespace shardwire
