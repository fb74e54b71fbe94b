#pragma once

// Tables and plans as docs/tables.md writes them in JSON.

#include "shardwire/base/encoding/json.hpp"
#include "shardwire/tensor/tables/table_plan.hpp"

namespace shardwire {

expected<std::vector<embedding_table>> parse_tables(const json& value);
expected<table_plan> parse_table_plan(const json& value);

/// Such as {"rank": 0, "offset": [0, 8], "shape": [100, 8]}.
void to_json(json& out, const placed_shard& shard);

} // namespace shardwire
