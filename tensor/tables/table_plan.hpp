#pragma once

// Embedding tables, and plans that spread them over ranks.

#include <map>

#include "shardwire/tensor/core/box.hpp"

namespace shardwire {

/// Optimizer state, which moves with its table's weights.
struct table_state {
  std::string name;
  dtype type = dtype::f32;
  /// One number for each row of a shard, and not one for each weight. A shard that is split by
  /// columns hands it to each part. Shards that merge take the mean, weighted by their columns.
  bool is_per_row = false;
};

struct embedding_table {
  std::string name;
  int64_t rows = 0;
  int64_t columns = 0;
  dtype type = dtype::f32;
  std::vector<table_state> states;
};

struct placed_shard {
  int64_t rank = 0;
  box region;

  bool operator==(const placed_shard&) const = default;
};

/// How one table is spread. A rank may come several times. With no sizes, the parts are cut as
/// `torch.chunk` cuts them.
class sharding {
public:
  static sharding table_wise(int64_t rank);
  static sharding row_wise(const dims& ranks, dims sizes = {});
  static sharding column_wise(dims ranks, dims sizes = {});
  /// `ranks[i][j]` gets the i-th run of rows and the j-th run of columns.
  static sharding grid(std::vector<dims> ranks, dims row_sizes = {}, dims column_sizes = {});
  static sharding replicated(dims ranks);
  /// Any boxes that tile the table. Equal boxes are replicas.
  static sharding of_shards(std::vector<placed_shard> shards);

  /// Sorted by box and then by rank, without the empty ones. Refuses gaps and overlaps.
  expected<std::vector<placed_shard>> shards_of(const embedding_table& table) const;

private:
  expected<std::vector<placed_shard>> cut(const embedding_table& table) const;

  std::vector<dims> grid_;
  dims row_sizes_;
  dims column_sizes_;
  dims replicas_;
  std::vector<placed_shard> shards_;
};

/// By the tables' names.
using table_plan = std::map<std::string, sharding>;

} // namespace shardwire
