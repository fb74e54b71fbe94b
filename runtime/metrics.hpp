#pragma once

#include <map>
#include <string>
#include <vector>

#include "shardwire/services/host/sync_figures.hpp"
#include "shardwire/transport/engine/counters.hpp"

namespace shardwire {

struct process_metrics {
  counters transfers;
  int64_t leases = 0;         ///< Now, at its publishers and relays.
  int64_t revoked_leases = 0; ///< Total, of the publishers that live.
  int64_t failed_pulls = 0;   ///< Total, of the subscribers that live.
  std::vector<int64_t> offered_versions;
  std::vector<int64_t> held_versions;
  int64_t calls = 0;                  ///< Total that a mesh's actors have been sent.
  int64_t failed_calls = 0;           ///< Total of those that gave an error.
  std::vector<party_figures> parties; ///< Its publishers and subscribers.

  int64_t errors() const { return transfers.failed_transfers + failed_pulls + failed_calls; }
};

/// Prometheus's text format, with the labels `mesh` and `rank`.
std::string to_prometheus(const std::string& mesh,
                          const std::map<int64_t, process_metrics>& by_rank);

} // namespace shardwire
