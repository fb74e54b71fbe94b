#pragma once

/// The REPL takes embedding tables and their plans as JSON. Both are objects with the tables' names
/// as keys.
///
/// A table looks like `{"users": {"rows": 1000, "columns": 64, "states": ["exp_avg"]}}`, and has
/// these keys:
///
/// | Key | Meaning |
/// |---|---|
/// | `rows`, `columns` | The shape of the whole table. Both are required. |
/// | `dtype` | The dtype of the weights. The default is `"f32"`. |
/// | `states` | Optimizer states with one number for each weight, as in Adam. |
/// | `row_states` | Optimizer states with one number for each row, as in row-wise Adagrad. |
///
/// `states` and `row_states` are lists of names, and the states are then F32. For other dtypes,
/// give an object from name to dtype, such as `{"exp_avg": "bf16"}`.
///
/// A plan looks like `{"users": {"row_wise": [0, 1]}}`. It gives each table one of these shardings,
/// in which the numbers after the first key are ranks:
///
/// - `{"table_wise": 0}` puts the whole table on one rank.
/// - `{"row_wise": [0, 1], "row_sizes": [600, 400]}` gives each rank a range of rows.
/// - `{"column_wise": [0, 1], "column_sizes": [16, 48]}` gives each rank a range of columns.
/// - `{"grid": [[0, 1], [2, 3]]}` has a list of ranks for each range of rows, and divides the
///   columns among that list. It may have `row_sizes`, `column_sizes` or both.
/// - `{"replicated": [0, 1]}` puts a copy of the whole table on each rank.
/// - `{"shards": [{"rank": 0, "offset": [0, 0], "shape": [1000, 64]}]}` places any boxes that cover
///   the table. Equal boxes are replicas, and others may not overlap.
///
/// The sizes are optional. Without them, the parts are cut as `torch.chunk` cuts them. A rank may
/// appear several times, and then holds several shards. The first plan must name every table, and a
/// later plan may leave out those that stay as they are.

#include "shardwire/base/encoding/json.hpp"
#include "shardwire/tensor/tables/table_plan.hpp"

namespace shardwire {

expected<std::vector<embedding_table>> parse_tables(const json& value);
expected<table_plan> parse_table_plan(const json& value);

/// Such as {"rank": 0, "offset": [0, 8], "shape": [100, 8]}.
void to_json(json& out, const placed_shard& shard);

} // namespace shardwire
