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
class replica_check {
public:
  replica_check(const catalog& wanted, const agreement& leases);

  /// False until it has passed.
  expected<bool> advance();

  error delay() const { return requests_->delay(); }

private:
  void ask(std::shared_ptr<replica_plan> asked);
  expected<void> check_equal() const;
  uint64_t spread_of_counts(const std::vector<replica_plan::place>& replicas) const;

  const catalog& wanted_;
  const agreement& leases_;
  std::shared_ptr<replica_plan> asked_;
  std::optional<digest_requests> requests_;
  /// The comparisons that are being made in full, and the spread of their write counts.
  std::map<size_t, uint64_t> suspects_;
};

} // namespace shardwire::sync
