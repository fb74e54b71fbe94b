#pragma once

// The job of `shardwire bench tables`. Everything follows from its few numbers, so ranks agree on
// each step's plan with no message.

#include "shardwire/runtime/mesh/actor_types.hpp"
#include "shardwire/tensor/tables/table_moves.hpp"

namespace shardwire {

struct table_workload {
  int64_t ranks = 0;
  int64_t tables = 0;
  int64_t rows = 0; ///< On average.
  int64_t columns = 0;
  int64_t plans = 0;
  int64_t seed = 0;

  table_list all_tables() const;

  /// Random kinds of sharding and uneven cuts, with each shard on the rank that has least so far.
  table_layout draw_plan(int64_t number) const;

  /// Step 0 has the first plan. No step has the plan of the step before.
  int64_t plan_at(int64_t step) const;

  /// The most that any plan gives the rank, so that it is nearly full.
  int64_t budget_of(int64_t rank) const;
};

SHARDWIRE_DECLARE_JSON(table_workload);

/// The type "table_trainer", made from a workload.
void add_table_trainer(actor_types& types);

} // namespace shardwire
