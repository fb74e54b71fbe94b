#pragma once

/// A step of reinforcement learning changes few of a model's BF16 values. With the publisher's
/// option `deltas`, a subscriber gets only those elements of its shards whose bits differ from what
/// it has. Nothing is lost, so NaNs and signed zeros arrive as they are. The changes are found
/// after any cast or quantising, so a change that rounds away is not sent.
///
/// In `last_pull`, `patched_bytes` is how much of the weights deltas brought up to date, and
/// `delta_bytes` is the size of those deltas.
///
/// ### When a piece comes in full
///
/// The subscriber cuts its weights into pieces of up to 2,097,152 elements, and tells the publisher
/// the digest of each. It never relies on a version's number, which would not show that something
/// else has written to a weight since. A piece comes in full in these cases:
///
/// - The publisher does not know its digest, as for a new subscriber, after `invalidate`, or after
///   something has written to it.
/// - The subscriber is too far behind. The publisher remembers up to 16 versions of a piece, and
///   drops the oldest while their deltas take more than a sixteenth of the piece's size. It keeps
///   the newest delta in any case.
/// - So many elements changed that the delta would take more than a quarter of the piece.
/// - Relaying is cheaper. Deltas are not relayed, so if the deltas for all subscribers would add up
///   to more than one copy of a tensor, the subscribers relay that tensor in full.
///
/// As without deltas, only `stage` keeps the old version through a failure. It fetches and decodes
/// the deltas. `commit` then digests the weights once more, and writes only the elements that
/// changed.
///
/// ### What it costs
///
/// - The trainer keeps one more copy of its shard, on the shard's device, for each dtype or format
///   that is read. It keeps the deltas in host memory.
/// - The trainer compares the shard with that copy once, at the first request for each version.
/// - The generator digests its weights once in each pull.
///
/// So deltas help where the network is much slower than memory, and not within one host.
///
/// A GPU compares, digests and patches its own memory. Only the changes cross the bus, to be
/// encoded or decoded on the host. Comparing takes up to 96 MiB more of the GPU's memory. If the
/// GPU has no room for the copy, the copy is kept on the host, and every version crosses the bus in
/// full. For weights on a GPU, `stage` applies the deltas to its second copy, and `commit` is a
/// copy within the GPU, as it is without deltas.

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
