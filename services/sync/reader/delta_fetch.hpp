#pragma once

#include "shardwire/services/sync/reader/pieces.hpp"
#include "shardwire/services/sync/reader/subscriber_state.hpp"

namespace shardwire::sync {

struct fetched_deltas {
  buffer_mask patched; ///< The buffers for some piece of which a delta came.
  std::vector<patch> patches;
  std::vector<piece> patched_pieces; ///< One for each patch.
  std::vector<piece> rest;           ///< The other pieces of those buffers.
  int64_t bytes = 0;                 ///< Of the deltas as they came.
};

/// Asks the sources that have deltas how the needed buffers differ from the live weights, and reads
/// the answers into new host memory. It leaves out a buffer that costs the sources less if its
/// readers relay it. It writes to no weight. Every reference must outlive it.
future<fetched_deltas> fetch_deltas(subscriber_state& own, execution& run, const agreement& leases,
                                    const buffer_mask& needed);

} // namespace shardwire::sync
