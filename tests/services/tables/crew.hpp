#pragma once

// Ranks of some tables, each with a runtime of its own, beside a per-element model of their values.

#include "services/sync/start_node.hpp"
#include "shardwire/tensor/tables/table_moves.hpp"
#include "support/expect.hpp"

namespace shardwire::test {

inline const table_list two{{"a", 64, 16}, {"b", 64, 16}};
inline constexpr int64_t table_bytes = 64 * 16 * 4; ///< Of each of the two.

using outcome_list = std::vector<expected<reshard_report>>;

class crew {
public:
  /// One rank for each of the options, connected and filled.
  crew(table_list all, const table_plan& plan, std::vector<table_options> options,
       const settings& wire = {});

  /// On every rank. The model follows if rank 0 succeeds.
  outcome_list reshard(const table_plan& plan, std::optional<duration> timeout = {});

  /// Has the model take a plan that the ranks took in another way.
  void follow(const table_plan& plan);

  /// Whether each rank has exactly the model's shards and values.
  ::testing::AssertionResult is_whole() const;

  /// The bytes of weights and element-wise state that a rank lacks for a plan.
  int64_t bytes_lacking(const table_plan& plan, int64_t rank) const;

  table_list tables;
  table_layout layout;
  std::vector<node_ptr> nodes;
  std::vector<table_set> ranks;

private:
  using check = std::function<void(const view& tensor, const std::vector<double>& values)>;

  void visit_tensors(const table_shard& shard, const check& visit) const;

  /// By table and state, a number for each weight. Row-wise state repeats across its shard.
  std::map<std::pair<std::string, std::string>, std::vector<double>> values_;
};

/// Any kind of sharding, with uneven and empty parts.
sharding random_sharding(std::mt19937_64& random, const embedding_table& table, int64_t ranks);

/// Reshards by random plans within a tight budget, and checks the values and the reports.
void check_random_plans(const settings& wire, int steps, std::optional<int> gpu = {});

} // namespace shardwire::test
