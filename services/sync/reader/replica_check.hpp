#pragma once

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

/// Refuses a version in which sources differ on a box that they all hold.
///
/// It compares sampled digests. Where the replicas' write counters have moved apart, one of them
/// was written to alone, and full digests decide.
future<void> compare_replicas(const catalog& wanted, const agreement& leases);

} // namespace shardwire::sync
