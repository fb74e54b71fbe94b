#pragma once

/// Several publishers may hold the same elements, either as whole tensors that are `replicated` or
/// as shards that overlap. Before a subscriber writes anything, it compares digests of samples from
/// those replicas. If their write counters have moved apart, which suggests that one of them was
/// written to alone, it compares full digests. If replicas differ, the pull fails with a mismatch
/// error whose `tensors` lists the names.
///
/// A subscriber compares up to 4,096 digests across all replicas, but always at least three
/// replicas of each shard: the one that it reads, the first in its list of sources, and one more. A
/// pull waits for the replicas that it compares, just as it waits for those that it reads.

#include "shardwire/services/sync/reader/proof.hpp"

namespace shardwire::sync {

/// The requests of a plan's comparisons, which stay the same from version to version.
struct replica_plan {
  /// Where one replica's digest will be in the answers.
  struct place {
    uint32_t share = 0;
    uint32_t item = 0;
  };

  std::vector<ask_digests> requests;      ///< For each share.
  std::vector<std::vector<place>> places; ///< For each comparison that is asked about.
  std::vector<size_t> comparisons;        ///< Which those are.
  /// For each, how far its replicas' write counts were apart when full digests were last equal.
  std::vector<uint64_t> harmless_spreads;
};

/// Fails with `errc::mismatch` if the leased sources differ on a box that they all hold.
future<void> compare_replicas(const catalog& wanted, const agreement& leases);

} // namespace shardwire::sync
