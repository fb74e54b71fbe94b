#pragma once

#include "shardwire/services/tables/commit_round.hpp"
#include "shardwire/services/tables/shard_storage.hpp"

namespace shardwire::tables {

/// Builds a rank's new shards beside its old ones. The old ones are published, and a subscriber
/// plans and reads what the new ones need from other ranks. So a reshard has the packing and the
/// checks of weight sync.
class migration {
public:
  migration(const services& wire, const table_list& tables, shard_storage& keeper,
            const table_layout& from, const table_layout& to, int64_t rank);
  migration(const migration&) = delete;

  /// Stops offering the old shards.
  ~migration();

  /// Offloads, offers, allocates and fills, in that order. Only the last waits for other ranks, so
  /// full ranks cannot deadlock. Replicas that differ are refused, whether or not they are read.
  expected<void> run(commit_round& call);

  const table_moves moves;
  shard_map arrived;
  reshard_report report;

private:
  /// One old shard's row-wise state, for a new shard that has more columns than it gives.
  struct row_share {
    view values; ///< On the host.
    int64_t first_row = 0;
    int64_t columns = 0;
  };

  struct row_merge {
    view target;
    int64_t columns = 0;
    std::vector<row_share> shares;
  };

  /// An old shard of this rank that others hold too. Each compares its own with the first holder's.
  struct replica {
    shard_id shard;
    int64_t first_holder = 0;
    uint64_t key = 0; ///< The table, and the first holder's place in its layout.
    digest sum = 0;
  };

  expected<void> digest_replicas(commit_round& call);
  expected<void> compare_replicas(commit_round& call) const;
  weight weight_of(size_t table, size_t tensor, const box& old_shard, const box& region,
                   view memory) const;
  expected<void> offer(commit_round& call);
  expected<void> allocate(commit_round& call);
  expected<void> add_pieces(const table_moves::arrival& one, size_t tensor);
  expected<void> pull(commit_round& call);
  expected<void> merge(commit_round& call, const row_merge& rows) const;

  const services& wire_;
  const table_list& tables_;
  shard_storage& keeper_;
  const int64_t rank_;
  std::vector<replica> replicas_;
  std::optional<publisher> offered_;
  weights wanted_;
  std::vector<std::pair<view, view>> copies_;
  std::vector<row_merge> merges_;
};

} // namespace shardwire::tables
