// The ranks of one generator, which pull together.

#include <future>

#include "services/sync/remote.hpp"

namespace shardwire::test {
namespace {

class groups : public ::testing::TestWithParam<publish_mode> {
protected:
  void step(int64_t version) {
    first.step(version);
    second.step(version);
  }

  generator member(int64_t rank, const std::string& name = "engine") const {
    return {start_node(), sources, {rank, 2}, {.group = subscriber_group{name, rank, 2}}};
  }

  trainer first{start_node(), GetParam(), {0, 2}};
  trainer second{start_node(), GetParam(), {1, 2}};
  std::vector<publisher_handle> sources{first.out.handle(), second.out.handle()};
  generator left = member(0);
  generator right = member(1);
};

INSTANTIATE_TEST_SUITE_P(all, groups, ::testing::Values(zero_copy, snapshot));

TEST_P(groups, a_rank_that_calls_late_gets_the_same_version_as_an_early_one) {
  step(1);
  auto early = left.in.pull();
  EXPECT_FALSE(early.wait_for(100ms));
  EXPECT_EQ(values_in(left.tensors), std::set<int64_t>{0});
  step(2);
  EXPECT_TRUE(right.gets(right.in.pull(), 2));
  EXPECT_TRUE(left.gets(early, 2));
}

TEST_P(groups, ranks_agree_while_the_trainer_runs_on) {
  std::jthread training{[&](const std::stop_token& stop) {
    for (int64_t version = 1; !stop.stop_requested(); ++version) {
      step(version);
      std::this_thread::sleep_for(2ms);
    }
  }};
  for (int round = 0; round < 40; ++round) {
    bool is_staged = round % 4 == 3;
    auto start = [&](const generator& one) { return is_staged ? one.in.stage() : one.in.pull(); };
    auto [one, other] = std::pair{start(left), start(right)};
    auto version = must(one.get());
    ASSERT_EQ(must(other.get()), version);
    ASSERT_TRUE(left.gets(is_staged ? left.in.commit() : one, version));
    ASSERT_TRUE(right.gets(is_staged ? right.in.commit() : other, version));
  }
}

TEST_P(groups, ranks_that_read_different_trainer_ranks_wait_for_the_one_that_lags) {
  auto rows = [&](int64_t rank) {
    return must(left.node->make_subscriber(
        sources,
        {weight::shard_at("rows", must(view::allocate(dtype::f32, {32, 64})), {64, 64},
                          {32 * rank, 0})},
        {.ignore = {"*"}, .group = subscriber_group{"rows", rank, 2}}));
  };
  auto [top, bottom] = std::pair{rows(0), rows(1)};
  second.step(1); // If the first had a snapshot of it too, the ranks could settle on that.
  first.step(2);
  auto [one, other] = std::pair{top.pull(), bottom.pull()};
  ASSERT_TRUE(eventually([&] { return second.status().waiting == 1; }));
  EXPECT_FALSE(one.done());
  second.step(2);
  EXPECT_EQ(must(one.get()), 2);
  EXPECT_EQ(must(other.get()), 2);
}

TEST_P(groups, a_missing_rank_is_a_deadline_and_the_next_call_works) {
  step(1);
  EXPECT_TRUE(fails_with(left.in.pull({}, 1s).get(), errc::deadline, "group 'engine'"));
  auto pull = left.in.pull();
  EXPECT_TRUE(right.gets(right.in.pull(), 1));
  EXPECT_TRUE(left.gets(pull, 1));
}

TEST_P(groups, a_rank_that_gives_up_fails_the_others) {
  auto [one, other] = std::pair{left.in.pull(), right.in.pull()};
  ASSERT_TRUE(eventually([&] { return first.status().waiting == 2; }));
  other.cancel();
  EXPECT_TRUE(fails_with(one.get(), errc::cancelled, "rank 1 of this generator"));
}

TEST_P(groups, ranks_that_name_different_versions_all_fail) {
  step(1);
  auto [one, other] = std::pair{left.in.pull(1), right.in.pull(2)};
  EXPECT_TRUE(fails_with(one.get(), errc::invalid_argument, "name the same version"));
  EXPECT_TRUE(fails_with(other.get(), errc::cancelled, "rank 0"));
}

TEST_P(groups, two_generators_cannot_share_a_name) {
  auto twin = member(0);
  auto [one, other] = std::pair{left.in.pull(), twin.in.pull()};
  for (const auto& pull : {one, other})
    EXPECT_TRUE(fails_with(pull.get(), errc::invalid_argument, "a group name of its own"));
  EXPECT_TRUE(fails_with(
      left.node->make_subscriber(sources, left.tensors, {.group = subscriber_group{"a", 2, 2}}),
      errc::invalid_argument, "outside a group of 2"));
}

TEST(group, gets_the_last_version_of_a_trainer_that_then_ends) {
  auto node = start_node();
  for (int round = 0; round < 8; ++round) { // Where the ranks meet is left to chance.
    std::vector<trainer> ranks{{node, zero_copy, {0, 2}}, {node, zero_copy, {1, 2}}};
    std::vector sources{ranks[0].out.handle(), ranks[1].out.handle()};
    std::vector<subscriber> readers;
    std::vector<future<int64_t>> pulls;
    for (int64_t rank : {0, 1}) {
      auto rows = must(view::allocate(dtype::f32, {32, 64}));
      readers.push_back(must(
          node->make_subscriber(sources, {weight::shard_at("rows", rows, {64, 64}, {32 * rank, 0})},
                                {.ignore = {"*"}, .group = subscriber_group{"last", rank, 2}})));
      pulls.push_back(readers.back().pull(1));
    }
    ASSERT_TRUE(
        eventually([&] { return ranks[0].status().waiting + ranks[1].status().waiting == 2; }));
    ranks[0].step(1);
    auto ending = std::async([&] {
      return ranks[0].out.retract().get().and_then([&] { return ranks[0].out.close().get(); });
    });
    ending.wait_for(50ms);
    ranks[1].step(1);
    for (const auto& pull : pulls)
      EXPECT_EQ(must(pull.get()), 1);
    must(ending.get());
  }
}

TEST(group, meets_elsewhere_once_a_frozen_replica_has_failed_a_pull) {
  trainer healthy{start_node(), snapshot};
  remote frozen{{}};
  std::vector sources{healthy.out.handle(), frozen.train(snapshot, {})};
  healthy.step(1);
  frozen.call("step", {{"version", 1}});
  auto node = start_node();
  std::vector<generator> groups; // With so many names, some meet at each source.
  for (int i = 0; i < 16; ++i) {
    subscriber_options options{.group = subscriber_group{std::to_string(i), 0, 1}};
    must(groups.emplace_back(node, sources, part{}, options).in.pull().get());
  }
  frozen.freeze();
  healthy.step(2);
  std::vector<future<int64_t>> pulls;
  pulls.reserve(groups.size());
  for (const auto& one : groups)
    pulls.push_back(one.in.pull({}, 2s));
  for (const auto& pull : pulls)
    EXPECT_TRUE(fails_with(pull.get(), errc::deadline, to_string(sources[1].owner)));
  for (const auto& one : groups)
    ASSERT_TRUE(one.gets(one.in.pull({}, 10s), 2));
}

TEST(group, a_rank_that_has_filled_succeeds_with_the_others_though_its_new_sources_are_away) {
  auto node = start_node();
  std::vector<publisher> trainers;
  std::vector<publisher_handle> sources;
  for (const auto* name : {"a", "b"}) {
    weights own{{name, must(view::allocate(dtype::f32, {4}))}};
    fill(own[0].memory, 1);
    trainers.push_back(must(node->make_publisher(own, snapshot)));
    sources.push_back(trainers.back().handle());
  }
  auto make_rank = [&](int64_t rank, const weights& live, const std::string& other) {
    fill(live[0].memory, 0);
    return must(
        node->make_subscriber(sources, live, {.ignore = {other}, .group = {{"g", rank, 2}}}));
  };
  auto early = make_rank(0, {{"a", must(view::allocate(dtype::f32, {4}))}}, "b");
  auto late = make_rank(1, {{"b", must(view::allocate(dtype::f32, {4}))}}, "a");
  auto first = early.pull({}, 20s);
  auto second = late.pull({}, 20s);
  ASSERT_TRUE(eventually([&] { return must(trainers[0].status().get()).waiting == 1; }));
  must(trainers[0].publish(1).get());
  ASSERT_TRUE(eventually([&] { return must(trainers[0].status().get()).leases == 0; }));
  EXPECT_FALSE(first.wait_for(200ms));
  sources.push_back({node->address(), 0, "absent"});
  must(early.set_sources(sources));
  must(trainers[1].publish(1).get());
  EXPECT_EQ(must(second.get()), 1);
  EXPECT_EQ(must(first.get()), 1);
}

} // namespace
} // namespace shardwire::test
