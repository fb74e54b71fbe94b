#pragma once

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
