// What moves in a reshard, and within what budget.

#include "services/tables/crew.hpp"
#include "support/each_transport.hpp"

namespace shardwire::test {
namespace {

class tables_on : public each_transport {};

INSTANTIATE_TEST_SUITE_P(all, tables_on, each_transport::all(), each_transport::name);

TEST_P(tables_on, random_plans_move_exactly_what_changes_owner) {
  check_random_plans(options, GetParam() == "verbs" ? 8 : 60);
}

table_plan owners(int64_t of_a, int64_t of_b) {
  return {{"a", sharding::table_wise(of_a)}, {"b", sharding::table_wise(of_b)}};
}

TEST_P(tables_on, two_full_ranks_swap) {
  crew all{two, owners(0, 1), {{.budget = table_bytes}, {.budget = table_bytes}}, options};
  for (const auto& one : all.reshard(owners(1, 0))) {
    auto report = must(one);
    EXPECT_EQ(report.moved.bytes_by_transport.at(GetParam()), table_bytes);
    EXPECT_EQ(report.offloaded_bytes, table_bytes);
    EXPECT_EQ(report.peak_device_bytes, table_bytes);
  }
  EXPECT_TRUE(all.is_whole());
}

TEST(tables, only_what_must_leave_is_offloaded) {
  table_list tables{{"large", 100, 1}, {"small", 10, 1}, {"incoming", 30, 1}};
  auto plan = [](int64_t own, int64_t other) {
    return table_plan{{"large", sharding::table_wise(own)},
                      {"small", sharding::table_wise(own)},
                      {"incoming", sharding::table_wise(other)}};
  };
  crew all{tables, plan(0, 1), {{.budget = 135 * 4}, {}}};
  auto outcomes = all.reshard(plan(1, 0));
  EXPECT_EQ(must(outcomes[0]).offloaded_bytes, 10 * 4);
  EXPECT_EQ(must(outcomes[0]).peak_device_bytes, 130 * 4);
  EXPECT_EQ(must(outcomes[1]).offloaded_bytes, 0);
  EXPECT_EQ(all.ranks[0].status().device_bytes, 30 * 4);
  EXPECT_TRUE(all.is_whole());
}

TEST(tables, shards_that_stay_are_not_touched) {
  crew all{two, owners(0, 0), {{}, {}}};
  auto staying = must(all.ranks[0].shards()).front();
  auto report = must(all.reshard(owners(0, 1))[0]);
  EXPECT_EQ(report.changed_tables, std::vector<std::string>{"b"});
  EXPECT_EQ(report.kept_bytes, table_bytes);
  EXPECT_EQ(report.copied_bytes, 0);
  EXPECT_EQ(must(all.ranks[0].shards()).front().weights.data(), staying.weights.data());
}

TEST(tables, row_state_is_copied_by_a_split_and_averaged_by_a_merge) {
  table_list tables{{"t", 1, 4, dtype::f32, {{"sum", dtype::f32, true}}}};
  crew all{tables, {{"t", sharding::column_wise({0, 1}, {1, 3})}}, {{}, {}}};
  auto sum_on = [&](int rank) -> float& {
    return *must(all.ranks[rank].shards()).front().states.at("sum").data<float>();
  };
  sum_on(0) = 8;
  sum_on(1) = 4;
  must(all.reshard({{"t", sharding::table_wise(0)}})[0]);
  EXPECT_EQ(sum_on(0), 5);
  must(all.reshard({{"t", sharding::column_wise({1, 0})}})[0]);
  EXPECT_EQ(sum_on(0), 5);
  EXPECT_EQ(sum_on(1), 5);
}

TEST(tables, hooks_run_around_the_move_on_every_rank) {
  std::vector<std::string> calls;
  const table_set* watched = nullptr;
  auto note = [&](const std::string& hook) {
    return [&, hook](const std::vector<std::string>& changing) {
      calls.push_back(hook + " " + changing.at(0) + " with " +
                      std::to_string(must(watched->shards()).size()));
      return expected<void>{};
    };
  };
  crew all{two, owners(0, 0), {{}, {.drain = note("drain"), .rebuild = note("rebuild")}}};
  watched = &all.ranks[1];
  must(all.reshard(owners(0, 1))[1]);
  must(all.reshard(owners(0, 1))[1]);
  EXPECT_EQ(calls, (std::vector<std::string>{"drain b with 0", "rebuild b with 1"}));
}

TEST(tables, a_view_that_is_kept_blocks_its_offload_and_stays_valid) {
  crew all{two, owners(0, 1), {{.budget = table_bytes}, {}}};
  auto kept = must(all.ranks[0].shards());
  for (const auto& one : all.reshard(owners(1, 0)))
    EXPECT_TRUE(fails_with(one, errc::limit, "is still referred to"));
  EXPECT_TRUE(all.is_whole());
  kept = must(all.ranks[1].shards());
  auto first = *kept.front().weights.data<float>();
  must(all.reshard(owners(1, 0))[0]);
  EXPECT_EQ(*kept.front().weights.data<float>(), first);
  EXPECT_TRUE(all.is_whole());
}

TEST(tables, wrong_use_is_refused) {
  auto node = start_node();
  EXPECT_TRUE(fails_with(node->make_tables(two, owners(0, 0), {.budget = table_bytes}), errc::plan,
                         "its budget is"));
  auto first = must(node->make_tables(two, owners(0, 1)));
  auto second = must(node->make_tables(two, owners(0, 1), {.rank = 1}));
  EXPECT_TRUE(fails_with(first.reshard({}).get(), errc::invalid_argument, "call connect first"));
  EXPECT_TRUE(fails_with(first.connect({first.handle(), first.handle()}), errc::invalid_argument,
                         "comes twice"));
  EXPECT_TRUE(fails_with(first.connect({second.handle()}), errc::invalid_argument, "is missing"));
  EXPECT_TRUE(fails_with(first.connect({first.handle()}), errc::plan, "use the ranks 0 to 0"));
  must(first.connect({first.handle(), second.handle()}));
  auto waiting = first.reshard({});
  EXPECT_TRUE(fails_with(first.reshard({}).get(), errc::invalid_argument, "under way"));
  must(first.close().get());
  EXPECT_TRUE(fails_with(waiting.get(), errc::cancelled, "closed"));
  EXPECT_TRUE(fails_with(tables_handle::from_bytes("nonsense"), errc::invalid_argument));
}

} // namespace
} // namespace shardwire::test
