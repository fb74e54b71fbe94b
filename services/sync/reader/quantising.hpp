#pragma once

/// With the option `quantize` of a subscriber or a stream, the trainer keeps its weights in F16,
/// BF16, F32 or F64, and the generator gets codes and scales. That sends half of BF16's bytes for
/// FP8, and under a third for FP4. It works on every back end, and combines with deltas and relays.
///
/// Each trainer rank quantises its own shard, so nothing is gathered. The result has exactly the
/// bits that quantising the whole tensor would give, however either side is sharded.
///
/// `quantize` maps globs to formats, such as `*.weight` to `fp8_block`, and the first glob that
/// matches a name counts. A subscriber has a tensor quantised only if its destination has the dtype
/// of the format's codes. So `*.weight` leaves alone the norms, and any layer that the generator
/// keeps in BF16. A stream or a traced loader has no destination to go by, so it gets codes and
/// scales for every matrix that matches. A tensor that is already quantised at the source is passed
/// on as it is.
///
/// ### What it costs
///
/// A trainer rank quantises each block once for each version, when the first subscriber asks for
/// it. It keeps the codes, on the device of their tensor, for as long as it offers that version. If
/// a block is split between trainer ranks, the subscriber carries the block's largest magnitude
/// from rank to rank, which takes one more round trip.
///
/// ### Errors
///
/// Each of these errors names the tensor, and comes before any weight is written.
///
/// - A tensor has a NaN or an infinity: `errc::invalid_argument`, or `ArgumentError`.
/// - The codes have a destination and their scales have none: a plan error, which gives the missing
///   name and shape.
/// - An FP4 format is asked for a matrix with an odd number of columns: a plan error.
/// - A snapshot has narrowed the tensor to 16 bits, so it would be rounded twice: a plan error,
///   unless the tensor matches the publisher's `rounded`.
/// - The sources' shards overlap in part, and their edges go through blocks: a plan error.
/// - Another subscriber has had the shard quantised together with different neighbouring shards, as
///   happens with a wrong list of sources: a mismatch error.

// Publishers never talk to each other. So the reader asks each for the largest magnitudes in the
// blocks that it shares with others, merges them, and sends them back with its request to quantise.
// `quantise_plan` says which sources must measure what, and who needs the result. Both sides turn a
// source's catalog into that of its codes and scales (`quantised_offer`), so the planner and the
// executor see only ordinary tensors.
//
// A source quantises in up to four batches, and the reader reads each while the next is made.
// Stripes, deltas and proofs may touch any tensor, so a pull that uses them has all batches made
// first.

#include "shardwire/services/sync/reader/agreement.hpp"

namespace shardwire::sync {

/// Has the sources quantise what the plan reads of the leased version, if it reads any such thing.
/// They do so in batches, and give a lease no access to what its batches so far leave out.
class source_quantising {
public:
  explicit source_quantising(const agreement& leases) : leases_(leases) {}

  /// Has each source measure, and quantise its first batch. It must come before every other use of
  /// the leases.
  future<void> begin();

  /// Has them quantise the rest. Nothing may be read from them meanwhile.
  future<void> finish();

  bool is_finished(size_t share) const;

  /// The reader's buffers that read something which this share's source has yet to quantise.
  buffer_mask waiting_buffers(size_t share, size_t buffers) const;

  /// Has the next batch quantised while `reading` reads from the earlier ones.
  future<void> advance(size_t share, future<void> reading);

private:
  const quantised_share& terms_of(size_t share) const;
  future<void> measure_at(size_t share);
  future<void> quantise_up_to(size_t share, size_t batches, future<void> reading);

  const agreement& leases_;
  std::vector<uint32_t> merged_;
  std::vector<size_t> batches_done_; ///< For each share. It is empty until they have measured.
};

/// The same in one step.
future<void> quantise_at_sources(const agreement& leases);

} // namespace shardwire::sync
