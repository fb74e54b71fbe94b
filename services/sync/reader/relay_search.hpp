#pragma once

#include "shardwire/services/sync/reader/reading.hpp"
#include "shardwire/services/sync/reader/subscriber_state.hpp"

namespace shardwire::sync {

/// One attempt's question for another subscriber that has the version.
struct relay_search {
  subscriber_state& own;
  const sync_plan& plan;
  execution& run;
  progress_meter& progress;
  const buffer_set& target;
  int64_t version = 0;
  bool will_serve = false;
  int64_t& relayed_bytes;
};

/// Fills what it can from relays, and clears that in `missing`. It fails only if it is cancelled.
/// Whatever goes wrong at a relay only leaves more for the trainers, whose leases the pull holds.
future<void> read_from_relays(relay_search search, buffer_mask& missing);

} // namespace shardwire::sync
