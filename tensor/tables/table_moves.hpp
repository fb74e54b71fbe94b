#pragma once

// What one rank has to do to get from one plan to another. All of it is pure.

#include <optional>
#include <span>

#include "shardwire/tensor/tables/table_plan.hpp"

namespace shardwire {

using table_list = std::vector<embedding_table>;

/// For each table of a list, what `sharding::shards_of` gives.
using table_layout = std::vector<std::vector<placed_shard>>;

/// The same tables, with their states, sorted by name. Refuses what cannot be resharded.
expected<table_list> check_tables(table_list tables);

/// A table that the plan leaves out stays as it is in `before`, unless that is empty.
expected<table_layout> lay_out(const table_list& tables, const table_plan& plan,
                               const table_layout& before = {});

expected<void> check_ranks(const table_list& tables, const table_layout& layout, int64_t ranks);

/// A shard's tensors: its weights, and then each state.
std::vector<geometry> tensors_of(const embedding_table& table, const box& region);

int64_t bytes_of(const embedding_table& table, const box& region);
int64_t bytes_on(const table_list& tables, const table_layout& layout, int64_t rank);

struct shard_id {
  size_t table = 0;
  box region;

  bool operator==(const shard_id&) const = default;
  bool operator<(const shard_id& other) const {
    return table != other.table ? table < other.table : region < other.region;
  }
};

struct table_moves {
  /// The part of a new shard that one old shard has.
  struct piece {
    box region;
    box old_shard;
    bool is_local = false;
  };

  struct arrival {
    shard_id shard;
    std::vector<piece> pieces;
  };

  static table_moves between(const table_layout& from, const table_layout& to, int64_t rank);

  std::vector<size_t> changed_tables; ///< On any rank.
  std::vector<shard_id> leaving;
  std::vector<arrival> arriving;
  std::vector<shard_id> offered; ///< The old shards that other ranks may read.
  dims sources;                  ///< The ranks that this one may read.
};

/// The indices of some sizes whose sum is at least `needed`, and the least such. Among very many
/// sizes it settles for the best of a bounded search. Nothing if all together fall short.
std::optional<std::vector<size_t>> least_that_frees(std::span<const int64_t> sizes, int64_t needed);

} // namespace shardwire
