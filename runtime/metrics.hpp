#pragma once

#include <map>
#include <string>
#include <vector>

#include "shardwire/services/host/sync_figures.hpp"
#include "shardwire/transport/engine/counters.hpp"

namespace shardwire {

/// The metrics of one runtime, as `runtime_ref::metrics` gives them.
struct process_metrics {
  /// The counters of its transfers, buffers and memory registrations.
  counters transfers;
  /// How many leases readers hold now at its publishers and relays.
  int64_t leases = 0;
  /// How many leases its publishers have ended early. Publishers that have closed do not count.
  int64_t revoked_leases = 0;
  /// How many pulls, stages and streams have failed. Subscribers and streams that have closed do
  /// not count, and neither do cancelled pulls.
  int64_t failed_pulls = 0;
  /// The versions that its publishers offer now.
  std::vector<int64_t> offered_versions;
  /// The versions that its subscribers hold now.
  std::vector<int64_t> held_versions;
  /// How many calls the mesh actors in this process have been sent.
  int64_t calls = 0;
  /// How many of those calls gave an error.
  int64_t failed_calls = 0;
  /// The metrics of each of its publishers and subscribers.
  std::vector<party_figures> parties;

  /// The sum of its failed transfers, pulls and calls.
  int64_t errors() const { return transfers.failed_transfers + failed_pulls + failed_calls; }
};

/// Formats the metrics of a mesh's ranks in Prometheus's text format. Each metric's name begins
/// with `shardwire_`, and each sample has the labels `mesh` and `rank`, from `mesh` and the keys of
/// `by_rank`. Any thread may call it.
std::string to_prometheus(const std::string& mesh,
                          const std::map<int64_t, process_metrics>& by_rank);

} // namespace shardwire
