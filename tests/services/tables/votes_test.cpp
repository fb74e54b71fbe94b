// All ranks take the new plan, or none does.

#include <future>
#include <semaphore>

#include "services/tables/crew.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/services/tables/ballot.hpp"

namespace shardwire::test {
namespace {

using namespace std::chrono_literals;

const table_plan before{{"a", sharding::table_wise(0)}, {"b", sharding::table_wise(1)}};
const table_plan swapped{{"a", sharding::table_wise(1)}, {"b", sharding::table_wise(0)}};

table_hook counting(std::atomic<int>& calls) {
  return [&](const auto&) { return ++calls, expected<void>{}; };
}

TEST(votes, disagreement_is_found_before_anything_moves) {
  std::atomic<int> drains = 0;
  table_options watched{.budget = table_bytes, .drain = counting(drains)};
  crew all{two, before, {watched, watched}};
  auto both_fail = [&](const future<reshard_report>& other, errc code, const std::string& words) {
    EXPECT_TRUE(fails_with(all.ranks[0].reshard(swapped).get(), code, words));
    EXPECT_TRUE(fails_with(other.get(), code, words));
  };
  const auto& second = all.ranks[1];
  both_fail(second.reshard(before), errc::plan, "were given different plans");
  both_fail(second.reshard({{"a", sharding::table_wise(1)}}), errc::plan, "its budget is 4096");
  both_fail(second.reshard({{"a", sharding::table_wise(2)}}), errc::plan, "goes to rank 2");
  both_fail(second.refuse({errc::io, "no plan file"}), errc::io, "rank 1: no plan file");
  EXPECT_EQ(drains, 0);
  EXPECT_EQ(all.nodes[0]->statistics().buffers, 0);
  must(all.reshard(swapped)[0]);
  EXPECT_TRUE(all.is_whole());
}

TEST(votes, ranks_that_began_differently_find_out) {
  auto node = start_node();
  auto check = [&](const table_list& tables, const table_plan& plan, const std::string& words) {
    auto first = must(node->make_tables(two, before));
    auto second = must(node->make_tables(tables, plan, {.rank = 1}));
    for (const auto& one : {first, second})
      must(one.connect({first.handle(), second.handle()}));
    for (const auto& one : {first.reshard(swapped), second.reshard(swapped)})
      EXPECT_TRUE(fails_with(one.get(), errc::plan, words));
  };
  check(two, swapped, "differ on how it is sharded now");
  check({two[0], {"b", 64, 16, dtype::bf16}}, before, "different tables or states");
}

TEST(votes, a_rank_that_does_not_come_is_named) {
  crew all{two, before, {{}, {}}};
  EXPECT_TRUE(fails_with(all.ranks[0].reshard(swapped, 500ms).get(), errc::deadline,
                         "rank 1 did not call reshard within"));
  EXPECT_TRUE(fails_with(all.ranks[1].reshard(swapped).get(), errc::deadline, "did not call"));
  EXPECT_TRUE(all.is_whole());
  must(all.reshard(swapped)[0]);
  EXPECT_TRUE(all.is_whole());
}

TEST(votes, ranks_meet_again_after_one_has_tried_alone) {
  crew all{two, before, {{}, {}}};
  EXPECT_TRUE(fails_with(all.ranks[0].reshard(swapped, 100ms).get(), errc::deadline));
  for (int attempt = 0; attempt < 2; ++attempt) {
    std::this_thread::sleep_for(1s); // So that rank 1 has heard of each failure, and is first.
    auto early = all.ranks[1].reshard(swapped);
    static_cast<void>(early.wait_for(100ms));
    auto late = all.ranks[0].reshard(swapped, attempt == 0 ? 100ms : 10s).get();
    if (early.get() && late)
      return;
  }
  FAIL() << "they stay a round apart";
}

/// Rank 0 makes its calls alone, but for the last, which waits for rank 1 to make them all.
bool a_late_rank_catches_up(const std::vector<int64_t>& cuts) {
  crew all{two, before, {{}, {}}};
  auto call = [&](size_t rank, size_t step, duration timeout) {
    auto cut = sharding::row_wise({0, 1}, {cuts[step], 64 - cuts[step]});
    return all.ranks[rank].reshard({{"a", cut}}, timeout);
  };
  size_t last = cuts.size() - 1;
  for (size_t step = 0; step < last; ++step)
    EXPECT_TRUE(fails_with(call(0, step, 10ms).get(), errc::deadline));
  std::this_thread::sleep_for(1s); // So that rank 1 has heard of each failure.
  for (size_t step = 0; step < last; ++step)
    EXPECT_FALSE(call(1, step, 10ms).get());
  auto first = call(0, last, 10s);
  return call(1, last, 10s).get() && first.get();
}

TEST(votes, a_rank_that_is_several_calls_late_stays_in_step) {
  EXPECT_TRUE(a_late_rank_catches_up({1, 2, 3}));
  EXPECT_TRUE(a_late_rank_catches_up({1, 2, 3, 4, 5}));
}

TEST(votes, a_rank_that_took_lateness_for_a_call_too_many_comes_back) {
  crew all{two, before, {{}, {}}};
  for (size_t rank : {0, 0, 1, 1}) {
    EXPECT_FALSE(all.ranks[rank].reshard(swapped, 10ms).get());
    std::this_thread::sleep_for(500ms); // So that the other rank has heard of it.
  }
  auto ends_well = [&](size_t rank) {
    expected<reshard_report> last;
    for (int64_t cut : {1, 2, 3, 4})
      last =
          all.ranks[rank].reshard({{"a", sharding::row_wise({0, 1}, {cut, 64 - cut})}}, 10s).get();
    return last.has_value();
  };
  auto other = std::async(std::launch::async, ends_well, 1);
  EXPECT_TRUE(ends_well(0));
  EXPECT_TRUE(other.get());
}

TEST(votes, a_failed_rebuild_says_which_plan_is_in_force) {
  table_options failing{.rebuild = [](const auto&) -> expected<void> { throw std::bad_alloc{}; }};
  crew all{two, before, {{}, failing}};
  auto outcomes = all.reshard(swapped);
  must(outcomes[0]);
  EXPECT_TRUE(fails_with(outcomes[1], errc::actor, "the new plan is in force"));
  EXPECT_TRUE(all.is_whole());
}

TEST(votes, a_hook_may_throw_anything) {
  table_options failing{.drain = [](const auto&) -> expected<void> { throw 1; }};
  crew all{two, before, {{}, failing}};
  EXPECT_TRUE(fails_with(all.reshard(swapped)[1], errc::actor, "the drain hook failed"));
  EXPECT_TRUE(all.is_whole());
}

TEST(votes, a_rank_that_drains_slowly_is_not_taken_for_a_restarted_one) {
  std::optional<crew> all;
  auto has_moved_bytes = [](const counters& now) {
    return std::ranges::any_of(now.bytes_by_transport, [](auto& one) { return one.second > 0; });
  };
  auto until_rank_1_has_read = [&](const auto&) {
    EXPECT_TRUE(eventually([&] { return has_moved_bytes(all->nodes[1]->statistics()); }));
    return expected<void>{};
  };
  all.emplace(two, table_plan{{"a", sharding::table_wise(0)}, {"b", sharding::row_wise({0, 2})}},
              std::vector<table_options>{{}, {}, {.drain = until_rank_1_has_read}, {}});
  for (const auto& one :
       all->reshard({{"a", sharding::table_wise(1)}, {"b", sharding::table_wise(3)}}))
    must(one);
  EXPECT_TRUE(all->is_whole());
}

/// Two full ranks have swapped and voted yes, while a third is still in its drain hook.
class doubt : public ::testing::Test {
protected:
  void SetUp() override {
    late = all.ranks[2].reshard(swapped);
    for (const auto& one : {all.ranks[0].reshard(swapped, 5s), all.ranks[1].reshard(swapped, 5s)})
      ASSERT_TRUE(fails_with(one.get(), errc::unknown_outcome, "no vote from rank 2"));
    EXPECT_EQ(all.ranks[0].status().phase, table_phase::in_doubt);
    EXPECT_TRUE(fails_with(all.ranks[0].shards(), errc::unknown_outcome, "call settle"));
    EXPECT_EQ(rebuilds, 0);
  }

  void TearDown() override {
    go.release();
    static_cast<void>(late->get());
  }

  void settle_both(plan_choice choice, bool commits) {
    for (int rank : {0, 1})
      EXPECT_EQ(must(all.ranks[rank].settle(choice).get()), commits);
    EXPECT_EQ(rebuilds, 2);
    if (commits)
      all.follow(swapped);
  }

  std::counting_semaphore<> go{0};
  expected<void> drained;
  std::atomic<int> rebuilds = 0;
  table_options waiting{.budget = table_bytes, .rebuild = counting(rebuilds)};
  crew all{two,
           before,
           {waiting, waiting, {.drain = [&](const auto&) { return go.acquire(), drained; }}}};
  std::optional<future<reshard_report>> late;
};

TEST_F(doubt, a_late_yes_commits) {
  EXPECT_TRUE(fails_with(all.ranks[0].settle({}, 50ms).get(), errc::unknown_outcome));
  go.release();
  must(late->get());
  settle_both(plan_choice::old_plan, true); // The votes outrank a choice.
  EXPECT_TRUE(all.is_whole());
}

TEST_F(doubt, a_late_no_brings_the_offloaded_shards_back) {
  drained = fail(errc::io, "the loader is stuck");
  go.release();
  EXPECT_TRUE(fails_with(late->get(), errc::io, "the drain hook failed: the loader is stuck"));
  settle_both(plan_choice::by_votes, false);
  EXPECT_EQ(all.ranks[0].status().device_bytes, table_bytes);
  EXPECT_TRUE(all.is_whole());
}

TEST_F(doubt, a_choice_ends_it) {
  settle_both(plan_choice::new_plan, true);
  EXPECT_TRUE(all.is_whole());
}

TEST_F(doubt, a_choice_that_conflicts_is_refused) {
  EXPECT_TRUE(must(all.ranks[0].settle(plan_choice::new_plan).get()));
  EXPECT_TRUE(fails_with(all.ranks[1].settle(plan_choice::old_plan).get(), errc::plan,
                         "settled on the new plan"));
  EXPECT_EQ(all.ranks[1].status().phase, table_phase::in_doubt);
  EXPECT_TRUE(must(all.ranks[1].settle().get()));
  all.follow(swapped);
  EXPECT_TRUE(all.is_whole());
}

TEST_F(doubt, opposite_choices_at_once_leave_one_plan) {
  std::vector pending{all.ranks[0].settle(plan_choice::old_plan),
                      all.ranks[1].settle(plan_choice::new_plan)};
  auto first = pending[0].get();
  auto second = pending[1].get();
  ASSERT_FALSE(first && second);
  EXPECT_TRUE(fails_with(first ? second : first, errc::plan));
  bool commits = second.has_value();
  settle_both(commits ? plan_choice::new_plan : plan_choice::old_plan, commits);
  EXPECT_TRUE(all.is_whole());
}

TEST(votes, replicas_that_differ_are_refused) {
  crew all{
      {{"a", 640, 16, dtype::f32, {{"m"}}}}, {{"a", sharding::replicated({0, 1})}}, {{}, {}, {}}};
  // With the first plan, no rank reads from another.
  for (const auto& how : {sharding::row_wise({0, 1}), sharding::table_wise(2)})
    for (bool is_state : {false, true}) {
      auto shard = must(all.ranks[1].shards()).front();
      auto& changed = (is_state ? shard.states.at("m") : shard.weights).data<float>()[4321];
      changed += 1;
      for (const auto& one : all.reshard({{"a", how}}))
        EXPECT_TRUE(fails_with(one, errc::mismatch, "replicas"));
      changed -= 1;
      EXPECT_TRUE(all.is_whole());
    }
  must(all.reshard({{"a", sharding::row_wise({1, 2})}})[0]);
  EXPECT_TRUE(all.is_whole());
}

TEST(votes, only_shards_with_no_live_replica_are_lost) {
  crew all{two, {{"a", sharding::replicated({0, 1})}, {"b", sharding::row_wise({0, 1})}}, {{}, {}}};
  must(all.ranks[1].close().get());
  all.ranks.pop_back();
  EXPECT_TRUE(fails_with(all.reshard(before)[0], errc::peer_lost, "'b' is lost with rank 1"));
  auto status = all.ranks[0].status();
  EXPECT_EQ(status.lost_ranks, dims{1});
  EXPECT_EQ(status.lost_shards, (decltype(status.lost_shards){{"b", {{1, {{32, 0}, {32, 16}}}}}}));
  EXPECT_TRUE(all.is_whole());
}

TEST(ballot, a_vote_that_one_rank_saw_reaches_the_rest) {
  using tables::vote;
  for (bool agrees : {true, false}) {
    std::vector<tables::ballot> ranks{{0, 3}, {1, 3}, {2, 3}};
    auto pass = [&](size_t from, size_t to) {
      auto news = ranks[from].tell(false);
      news.lost = {false, false, true};
      return ranks[to].hear(from, news);
    };
    ranks[0].cast({});
    ranks[1].cast({});
    ranks[2].cast(agrees ? expected<void>{} : fail(errc::io, "no"));
    ranks[2].cast(agrees ? fail(errc::io, "no") : expected<void>{});
    EXPECT_FALSE(ranks[0].is_stuck({false, false, true}));
    EXPECT_TRUE(pass(1, 0));
    EXPECT_EQ(ranks[0].verdict(), vote::unknown);
    EXPECT_TRUE(ranks[0].is_stuck({false, false, true}));
    EXPECT_TRUE(pass(2, 1));
    EXPECT_TRUE(pass(1, 0));
    EXPECT_FALSE(pass(1, 0));
    EXPECT_EQ(ranks[0].verdict(), agrees ? vote::yes : vote::no);
  }
}

} // namespace
} // namespace shardwire::test
