#include "shardwire/tensor/tables/table_json.hpp"
#include "shardwire/tensor/tables/table_moves.hpp"
#include "support/expect.hpp"

namespace shardwire::test {
namespace {

using shard_list = std::vector<placed_shard>;

const embedding_table users{"users", 10, 6};

TEST(table_plan, each_sharding_gives_its_boxes) {
  auto shards = [](const sharding& how) { return must(how.shards_of(users)); };
  box whole{{0, 0}, {10, 6}};
  EXPECT_EQ(shards(sharding::table_wise(2)), (shard_list{{2, whole}}));
  EXPECT_EQ(shards(sharding::replicated({1, 0})), (shard_list{{0, whole}, {1, whole}}));
  EXPECT_EQ(shards(sharding::row_wise({2, 0, 2})),
            (shard_list{{2, {{0, 0}, {4, 6}}}, {0, {{4, 0}, {4, 6}}}, {2, {{8, 0}, {2, 6}}}}));
  EXPECT_EQ(shards(sharding::column_wise({0, 1, 2}, {1, 0, 5})),
            (shard_list{{0, {{0, 0}, {10, 1}}}, {2, {{0, 1}, {10, 5}}}}));
  EXPECT_EQ(shards(sharding::grid({{0, 1}, {2, 3}}, {7, 3})), (shard_list{{0, {{0, 0}, {7, 3}}},
                                                                          {1, {{0, 3}, {7, 3}}},
                                                                          {2, {{7, 0}, {3, 3}}},
                                                                          {3, {{7, 3}, {3, 3}}}}));
}

TEST(table_plan, what_does_not_tile_the_table_is_refused) {
  box top{{0, 0}, {6, 6}};
  std::vector<std::pair<sharding, std::string>> cases{
      {sharding::row_wise({0, 1}, {4, 4}), "make them add up"},
      {sharding::row_wise({0, 1}, {INT64_MAX, INT64_MAX}), "make them add up"},
      {sharding::column_wise({0, 1}, {-1, 7}), "make them add up"},
      {sharding::row_wise({0, 1}, {10}), "one size for each"},
      {sharding::row_wise({}), "no rank gets"},
      {sharding::grid({{0, 1}, {2}}), "equally long"},
      {sharding::table_wise(-1), "count ranks from 0"},
      {sharding::replicated({1, 1}), "twice"},
      {sharding::of_shards({{0, top}}), "no rank gets"},
      {sharding::of_shards({{0, top}, {1, {{5, 0}, {5, 6}}}}), "overlap"},
      {sharding::of_shards({{0, {{0, 0}, {11, 6}}}}), "is not within"},
      {sharding::of_shards({{0, {{0}, {10}}}}), "is not within"}};
  for (const auto& [how, words] : cases) {
    EXPECT_TRUE(fails_with(how.shards_of(users), errc::plan, words));
    EXPECT_TRUE(fails_with(how.shards_of(users), errc::plan, "users"));
  }
}

TEST(table_plan, bad_tables_are_refused) {
  auto refuses = [](const table_list& tables, const std::string& words) {
    return fails_with(check_tables(tables), errc::invalid_argument, words);
  };
  EXPECT_TRUE(refuses({}, "at least one"));
  EXPECT_TRUE(refuses({users, users}, "two tables"));
  EXPECT_TRUE(refuses({{"t", 0, 4}}, "0 rows"));
  EXPECT_TRUE(refuses({{"t", INT64_MAX, 4}}, "split it"));
  EXPECT_TRUE(refuses({{"t", 1, 4, dtype::f32, {{"weights"}}}}, "a name of its own"));
  EXPECT_TRUE(refuses({{"t", 1, 4, dtype::f32, {{"n", dtype::i64, true}}}}, "cannot be averaged"));
}

TEST(table_plan, only_a_later_plan_may_leave_tables_out) {
  auto tables = must(check_tables({users, {"items", 4, 4}}));
  table_plan some{{"users", sharding::table_wise(1)}};
  EXPECT_TRUE(fails_with(lay_out(tables, some), errc::plan, "leaves it out"));
  auto first = must(
      lay_out(tables, {{"users", sharding::table_wise(0)}, {"items", sharding::table_wise(0)}}));
  auto next = must(lay_out(tables, some, first));
  EXPECT_EQ(next[0], first[0]);
  EXPECT_EQ(bytes_on(tables, next, 1), 10 * 6 * 4);
  EXPECT_TRUE(fails_with(check_ranks(tables, next, 1), errc::plan, "rank 1"));
  EXPECT_TRUE(fails_with(lay_out(tables, {{"usres", sharding::table_wise(0)}}, first), errc::plan,
                         "[users"));
}

TEST(table_moves, new_boundaries_move_only_the_rows_between_them) {
  auto cut_at = [](int64_t row) {
    return table_layout{must(sharding::row_wise({0, 1, 2}, {row, 8 - row, 2}).shards_of(users))};
  };
  auto growing = table_moves::between(cut_at(3), cut_at(5), 0);
  ASSERT_EQ(growing.arriving.size(), 1);
  const auto& pieces = growing.arriving[0].pieces;
  ASSERT_EQ(pieces.size(), 2);
  EXPECT_TRUE(pieces[0].is_local && !pieces[1].is_local);
  EXPECT_EQ(pieces[1].region, (box{{3, 0}, {2, 6}}));
  EXPECT_EQ(growing.sources, dims{1});
  EXPECT_TRUE(growing.offered.empty());
  auto shrinking = table_moves::between(cut_at(3), cut_at(5), 1);
  EXPECT_TRUE(shrinking.sources.empty());
  EXPECT_EQ(shrinking.offered.size(), 1);
  auto staying = table_moves::between(cut_at(3), cut_at(5), 2);
  EXPECT_EQ(staying.changed_tables.size(), 1);
  EXPECT_TRUE(staying.leaving.empty() && staying.arriving.empty() && staying.offered.empty());
}

TEST(table_moves, the_offload_is_the_least_of_all_subsets) {
  auto random = seeded_random();
  for (int round = 0; round < 300; ++round) {
    dims sizes(pick(random, 0, 9));
    for (auto& one : sizes)
      one = pick(random, 1, 50);
    auto needed = pick(random, -5, 250);
    auto least = INT64_MAX;
    for (size_t subset = 0; subset < size_t{1} << sizes.size(); ++subset) {
      int64_t sum = 0;
      for (size_t i = 0; i < sizes.size(); ++i)
        sum += (subset >> i & 1) != 0 ? sizes[i] : 0;
      least = sum >= needed ? std::min(least, sum) : least;
    }
    auto chosen = least_that_frees(sizes, needed);
    int64_t freed = chosen ? 0 : INT64_MAX;
    for (auto index : chosen.value_or(std::vector<size_t>{}))
      freed += std::exchange(sizes[index], 0);
    ASSERT_EQ(freed, least);
  }
}

TEST(table_json, tables_and_plans_are_read) {
  auto tables = must(parse_tables(json::parse(R"({"users": {"rows": 10, "columns": 6,
      "dtype": "bf16", "states": ["m"], "row_states": {"sum": "f64"}}})")));
  EXPECT_EQ(bytes_of(tables.at(0), {{0, 0}, {10, 6}}), 60 * 2 + 60 * 4 + 10 * 8);
  std::vector<std::pair<std::string, sharding>> cases{
      {R"({"table_wise": 1})", sharding::table_wise(1)},
      {R"({"replicated": [0, 2]})", sharding::replicated({0, 2})},
      {R"({"row_wise": [1, 0], "row_sizes": [3, 7]})", sharding::row_wise({1, 0}, {3, 7})},
      {R"({"column_wise": [1, 0]})", sharding::column_wise({1, 0})},
      {R"({"grid": [[0, 1], [2, 3]], "column_sizes": [1, 5]})",
       sharding::grid({{0, 1}, {2, 3}}, {}, {1, 5})},
      {R"({"shards": [{"rank": 3, "offset": [0, 0], "shape": [10, 6]}]})",
       sharding::table_wise(3)}};
  for (const auto& [text, how] : cases) {
    auto plan = must(parse_table_plan(json{{"users", json::parse(text)}}));
    EXPECT_EQ(must(plan.at("users").shards_of(users)), must(how.shards_of(users))) << text;
  }
  for (const auto* text : {"3", "{}", R"({"table_wise": "0"})", R"({"row_wise": 2})",
                           R"({"table_wise": 0, "row_sizes": [10]})", R"({"rowwise": [0]})"})
    EXPECT_TRUE(fails_with(parse_table_plan(json{{"users", json::parse(text)}}),
                           errc::invalid_argument, "users"))
        << text;
}

} // namespace
} // namespace shardwire::test
