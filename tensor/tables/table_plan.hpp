#pragma once

/// Embedding tables, and plans that spread them over ranks. These are plain values: any number of
/// threads may read one, as long as none changes it.

#include <map>

#include "shardwire/tensor/core/box.hpp"

namespace shardwire {

/// A tensor of optimizer state, which moves with its table's weights.
struct table_state {
  /// Its name, which must be unique within the table. It may not be empty or "weights", or contain
  /// `/` or `@`.
  std::string name;
  /// Its dtype. A per-row state must be F16, BF16, F32 or F64.
  dtype type = dtype::f32;
  /// Whether it has one number for each row of a shard, as in row-wise Adagrad, and not one for
  /// each weight, as in Adam. When a shard is split by columns, each part gets a copy. When shards
  /// merge, the result is their mean, weighted by their columns.
  bool is_per_row = false;
};

/// Describes one embedding table, as a whole. It may have up to 2^46 weights.
struct embedding_table {
  /// A name that is not empty, and that no other table of the set has.
  std::string name;
  /// The number of embeddings, at least 1.
  int64_t rows = 0;
  /// The length of each embedding, at least 1.
  int64_t columns = 0;
  /// The dtype of the weights.
  dtype type = dtype::f32;
  /// The optimizer's state.
  std::vector<table_state> states;
};

/// One shard of a table, and the rank that holds it.
struct placed_shard {
  /// The rank, counted from 0.
  int64_t rank = 0;
  /// The shard's rows and columns.
  box region;

  bool operator==(const placed_shard&) const = default;
};

/// How one table is spread over ranks. A rank may appear several times in a list of ranks, and then
/// holds several shards. Where no sizes are given, the parts are cut as `torch.chunk` cuts them.
///
/// The functions that make a sharding check nothing. It is checked when it is applied to a table,
/// with the errors of `shards_of`.
class sharding {
public:
  /// Puts the whole table on `rank`.
  static sharding table_wise(int64_t rank);
  /// Gives each of `ranks` a range of rows, in order. `sizes` has the number of rows for each.
  static sharding row_wise(const dims& ranks, dims sizes = {});
  /// Gives each of `ranks` a range of columns, in order. `sizes` has the number of columns for
  /// each.
  static sharding column_wise(dims ranks, dims sizes = {});
  /// Gives `ranks[i][j]` the i-th range of rows and the j-th range of columns. `row_sizes` and
  /// `column_sizes` have the lengths of those ranges.
  static sharding grid(std::vector<dims> ranks, dims row_sizes = {}, dims column_sizes = {});
  /// Puts a copy of the whole table on each of `ranks`.
  static sharding replicated(dims ranks);
  /// Places any `shards` that together cover the table. Two boxes must be disjoint or equal, and
  /// equal boxes are replicas.
  static sharding of_shards(std::vector<placed_shard> shards);

  /// The shards of `table`, sorted by box and then by rank, without the empty ones. Fails with
  /// `errc::plan` if the sizes are not one for each part or do not add up, a grid is not
  /// rectangular, a rank is negative or gets the same box twice, or the boxes leave a gap, overlap
  /// in part or lie outside the table.
  expected<std::vector<placed_shard>> shards_of(const embedding_table& table) const;

private:
  expected<std::vector<placed_shard>> cut(const embedding_table& table) const;

  std::vector<dims> grid_;
  dims row_sizes_;
  dims column_sizes_;
  dims replicas_;
  std::vector<placed_shard> shards_;
};

/// The sharding of each table, by the table's name. The first plan must name every table. A later
/// plan may leave out the tables that stay as they are.
using table_plan = std::map<std::string, sharding>;

} // namespace shardwire
