#include "shardwire/tensor/tables/table_json.hpp"

#include "shardwire/base/fail.hpp"

namespace shardwire {
namespace {

unexpected wrong(const json& value, std::string_view key, std::string_view wanted) {
  return fail(errc::invalid_argument, "'{}' is {}; give {}", key, excerpt(value), wanted);
}

expected<int64_t> integer(const json& value, std::string_view key) {
  if (!value.is_number_integer())
    return wrong(value, key, "a whole number");
  return value.get<int64_t>();
}

/// Null is the empty list.
template <class T>
expected<std::vector<T>> list_of(const json& value, std::string_view key,
                                 expected<T> (*read)(const json&, std::string_view)) {
  if (!value.is_array() && !value.is_null())
    return wrong(value, key, "a list");
  std::vector<T> all;
  for (const auto& one : value) {
    SHARDWIRE_TRY(item, read(one, key));
    all.push_back(std::move(item));
  }
  return all;
}

expected<dims> integers(const json& value, std::string_view key) {
  return list_of(value, key, integer);
}

expected<dtype> type_of(const json& value, std::string_view key) {
  if (value.is_null())
    return dtype::f32;
  return value.is_string() ? parse_dtype(value.get<std::string>())
                           : wrong(value, key, "a dtype such as \"f32\"");
}

expected<void> add_states(embedding_table& table, const json& value, bool is_per_row) {
  const auto* key = is_per_row ? "row_states" : "states";
  for (const auto& [name, one] : value.items()) {
    if (!value.is_structured() || (value.is_array() && !one.is_string()))
      return wrong(value, key, "a list of names, or a dtype for each name");
    SHARDWIRE_TRY(type, value.is_array() ? dtype::f32 : type_of(one, key));
    table.states.push_back({value.is_array() ? one.get<std::string>() : name, type, is_per_row});
  }
  return {};
}

expected<embedding_table> parse_table(const json& value) {
  SHARDWIRE_CHECK(check_keys(value, {"rows", "columns", "dtype", "states", "row_states"}));
  SHARDWIRE_TRY(rows, integer(member(value, "rows"), "rows"));
  SHARDWIRE_TRY(columns, integer(member(value, "columns"), "columns"));
  SHARDWIRE_TRY(type, type_of(member(value, "dtype"), "dtype"));
  embedding_table table{{}, rows, columns, type};
  SHARDWIRE_CHECK(add_states(table, member(value, "states"), false));
  SHARDWIRE_CHECK(add_states(table, member(value, "row_states"), true));
  return table;
}

expected<placed_shard> parse_shard(const json& value, std::string_view) {
  SHARDWIRE_CHECK(check_keys(value, {"rank", "offset", "shape"}));
  SHARDWIRE_TRY(rank, integer(member(value, "rank"), "rank"));
  SHARDWIRE_TRY(offset, integers(member(value, "offset"), "offset"));
  SHARDWIRE_TRY(shape, integers(member(value, "shape"), "shape"));
  return placed_shard{rank, {offset, shape}};
}

expected<sharding> parse_sharding(const json& value) {
  SHARDWIRE_CHECK(check_keys(value, {"table_wise", "row_wise", "column_wise", "grid", "replicated",
                                     "shards", "row_sizes", "column_sizes"}));
  SHARDWIRE_TRY(rows, integers(member(value, "row_sizes"), "row_sizes"));
  SHARDWIRE_TRY(columns, integers(member(value, "column_sizes"), "column_sizes"));
  auto is = [&](const char* kind, bool has_rows = false, bool has_columns = false) {
    size_t keys = 1 + static_cast<size_t>(has_rows && value.contains("row_sizes")) +
                  static_cast<size_t>(has_columns && value.contains("column_sizes"));
    return value.contains(kind) && value.size() == keys;
  };
  if (is("table_wise"))
    return integer(value["table_wise"], "table_wise").map(sharding::table_wise);
  if (is("replicated"))
    return integers(value["replicated"], "replicated").map(sharding::replicated);
  if (is("shards"))
    return list_of(value["shards"], "shards", parse_shard).map(sharding::of_shards);
  if (is("row_wise", true))
    return integers(value["row_wise"], "row_wise").map([&](const dims& ranks) {
      return sharding::row_wise(ranks, rows);
    });
  if (is("column_wise", false, true))
    return integers(value["column_wise"], "column_wise").map([&](const dims& ranks) {
      return sharding::column_wise(ranks, columns);
    });
  if (is("grid", true, true))
    return list_of(value["grid"], "grid", integers).map([&](const auto& ranks) {
      return sharding::grid(ranks, rows, columns);
    });
  return fail(
      errc::invalid_argument,
      "its sharding is {}; give one of table_wise, row_wise, column_wise, grid, replicated and "
      "shards, with row_sizes only if it divides rows and column_sizes only if it divides columns",
      excerpt(value));
}

template <class T>
expected<std::map<std::string, T>> by_table(const json& value, std::string_view what,
                                            expected<T> (*read)(const json&)) {
  if (!value.is_object())
    return wrong(value, what, "an object with the tables' names as keys");
  std::map<std::string, T> all;
  for (const auto& [name, one] : value.items()) {
    auto parsed = read(one);
    if (!parsed)
      return fail_tensor(parsed.error().code, name, "{}", parsed.error().cause);
    all.emplace(name, std::move(*parsed));
  }
  return all;
}

} // namespace

expected<std::vector<embedding_table>> parse_tables(const json& value) {
  SHARDWIRE_TRY(parsed, by_table(value, "tables", parse_table));
  std::vector<embedding_table> all;
  for (auto& [name, one] : parsed)
    all.emplace_back(std::move(one)).name = name;
  return all;
}

expected<table_plan> parse_table_plan(const json& value) {
  return by_table(value, "plan", parse_sharding);
}

void to_json(json& out, const placed_shard& shard) {
  out = {{"rank", shard.rank}, {"offset", shard.region.offset}, {"shape", shard.region.shape}};
}

} // namespace shardwire
