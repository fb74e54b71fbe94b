#include <semaphore>

#include "services/sync/cast.hpp"

namespace shardwire::test {
namespace {

class versions : public ::testing::TestWithParam<publish_mode> {
protected:
  void step(int64_t version) {
    first.step(version);
    second.step(version);
  }

  trainer first{start_node(), GetParam(), {0, 2}};
  trainer second{start_node(), GetParam(), {1, 2}};
  std::vector<publisher_handle> sources{first.out.handle(), second.out.handle()};
  generator reader{start_node(), sources};
};

INSTANTIATE_TEST_SUITE_P(all, versions, ::testing::Values(zero_copy, snapshot));

TEST_P(versions, a_pull_gives_the_newest_and_the_held_one_moves_nothing) {
  EXPECT_EQ(reader.in.version(), std::nullopt);
  step(0);
  EXPECT_TRUE(reader.gets(reader.in.pull(), 0));
  step(3);
  step(7);
  EXPECT_TRUE(reader.gets(reader.in.pull(), 7));
  EXPECT_EQ(reader.in.last_pull().moved.useful_bytes, bytes_in(reader.tensors));
  for (auto version : {std::optional<int64_t>{}, {7}}) {
    EXPECT_TRUE(reader.gets(reader.in.pull(version), 7));
    EXPECT_EQ(reader.in.last_pull().moved.wire_bytes, 0);
  }
}

TEST_P(versions, a_waiting_pull_gets_its_version_though_the_trainer_runs_on) {
  auto pull = reader.in.pull(5);
  ASSERT_TRUE(eventually([&] { return first.status().waiting + second.status().waiting == 2; }));
  for (int64_t version = 1; version < 30; ++version)
    step(version);
  EXPECT_TRUE(reader.gets(pull, 5));
}

TEST_P(versions, a_version_that_has_passed_is_gone_and_so_is_the_held_one) {
  step(1);
  ASSERT_TRUE(reader.gets(reader.in.pull(), 1));
  for (int64_t version : {2, 4, 5})
    step(version);
  EXPECT_TRUE(fails_with(reader.in.pull(2).get(), errc::version_gone, "latest is 5"));
  EXPECT_EQ(reader.in.version(), std::nullopt);
  EXPECT_TRUE(fails_with(reader.in.pull(3).get(), errc::version_gone));
  EXPECT_TRUE(reader.gets(reader.in.pull(), 5));
}

TEST_P(versions, a_pull_waits_for_the_rank_that_lags_and_names_it) {
  for (int64_t version : {1, 2, 3, 4, 5})
    first.step(version);
  second.step(1);
  auto late = reader.in.pull({}, 2s).get();
  EXPECT_TRUE(fails_with(late, errc::deadline, "has not published version 5"));
  EXPECT_TRUE(fails_with(late, errc::deadline, to_string(second.node->address())));
  auto pull = reader.in.pull();
  ASSERT_TRUE(eventually([&] { return second.status().waiting == 1; }));
  for (int64_t version : {2, 3, 5}) // Not 4, which the first may still offer as a snapshot.
    second.step(version);
  EXPECT_TRUE(reader.gets(pull, 5));
}

TEST_P(versions, the_ranks_of_a_generator_agree_through_available) {
  generator left{start_node(), sources, {0, 2}};
  generator right{start_node(), sources, {1, 2}};
  step(1);
  auto news = left.in.available(1);
  EXPECT_FALSE(news.wait_for(100ms));
  step(2);
  auto chosen = must(news.get());
  EXPECT_EQ(values_in(left.tensors), std::set<int64_t>{0});
  EXPECT_TRUE(left.gets(left.in.pull(chosen), 2));
  EXPECT_TRUE(right.gets(right.in.pull(chosen), 2));
}

TEST_P(versions, staging_leaves_the_old_weights_whole_until_the_commit) {
  EXPECT_TRUE(fails_with(reader.in.commit().get(), errc::invalid_argument, "nothing is staged"));
  step(1);
  ASSERT_TRUE(reader.gets(reader.in.pull(), 1));
  EXPECT_TRUE(fails_with(reader.in.stage(2, 50ms).get(), errc::deadline));
  step(2);
  EXPECT_EQ(must(reader.in.stage().get()), 2);
  EXPECT_EQ(reader.in.version(), 1);
  EXPECT_EQ(values_in(reader.tensors), std::set<int64_t>{1});
  step(3);
  EXPECT_TRUE(reader.gets(reader.in.commit(), 2));
  EXPECT_TRUE(fails_with(reader.in.commit().get(), errc::invalid_argument));
}

TEST_P(versions, the_hook_runs_once_per_version_before_it_is_held) {
  std::vector<int64_t> seen;
  std::optional<generator> own;
  auto hook = [&](int64_t version) -> expected<void> {
    EXPECT_EQ(own->in.version(), std::nullopt);
    EXPECT_EQ(values_in(own->tensors), std::set{version});
    seen.push_back(version);
    if (version == 3)
      throw std::runtime_error{"no scales"};
    return {};
  };
  own.emplace(start_node(), sources, part{}, subscriber_options{.hook = hook});
  step(1);
  EXPECT_TRUE(own->gets(own->in.pull(), 1));
  EXPECT_TRUE(own->gets(own->in.pull(), 1));
  step(2);
  must(own->in.stage().get());
  EXPECT_TRUE(own->gets(own->in.commit(), 2));
  step(3);
  EXPECT_TRUE(fails_with(own->in.pull().get(), errc::actor, "no scales"));
  EXPECT_EQ(own->in.version(), std::nullopt);
  EXPECT_EQ(seen, (std::vector<int64_t>{1, 2, 3}));
}

TEST_P(versions, a_hook_that_hangs_fails_its_pull_and_no_other_writes_under_it) {
  std::binary_semaphore gate{0};
  auto hook = [&](int64_t version) {
    if (version == 1)
      gate.acquire();
    return expected<void>{};
  };
  generator own{start_node(), sources, {}, {.hook = hook}};
  step(1);
  EXPECT_TRUE(fails_with(own.in.pull({}, 1s).get(), errc::deadline, "the hook has not returned"));
  EXPECT_EQ(own.in.version(), std::nullopt);
  step(2);
  EXPECT_TRUE(fails_with(own.in.pull({}, 50ms).get(), errc::deadline, "the hook has not returned"));
  EXPECT_EQ(values_in(own.tensors), std::set<int64_t>{1});
  gate.release();
  EXPECT_TRUE(own.gets(own.in.pull(), 2));
}

TEST_P(versions, a_renamer_that_hangs_fails_its_pull_and_does_not_hold_up_closing) {
  using new_names = std::vector<std::optional<std::string>>;
  auto gate = std::make_shared<std::binary_semaphore>(0);
  auto rename = [gate](const std::vector<std::string>& names) {
    gate->acquire();
    return expected<new_names>{new_names(names.begin(), names.end())};
  };
  generator own{start_node(), sources, {}, {.rename = rename}};
  step(1);
  EXPECT_TRUE(fails_with(own.in.pull({}, 500ms).get(), errc::deadline));
  must(own.in.close().get(20s));
  gate->release();
}

TEST_P(versions, a_commit_that_is_cancelled_too_late_says_that_it_has_succeeded) {
  std::binary_semaphore has_begun{0};
  std::binary_semaphore gate{0};
  auto hook = [&](int64_t) {
    has_begun.release();
    gate.acquire();
    return expected<void>{};
  };
  generator own{start_node(), sources, {}, {.hook = hook}};
  step(1);
  must(own.in.stage().get());
  auto commit = own.in.commit();
  has_begun.acquire();
  commit.cancel();
  gate.release();
  EXPECT_TRUE(own.gets(commit, 1));
}

TEST_P(versions, cancelling_or_closing_ends_a_pull_and_its_requests) {
  auto pull = reader.in.pull();
  ASSERT_TRUE(eventually([&] { return first.status().waiting == 1; }));
  pull.cancel();
  EXPECT_TRUE(fails_with(pull.get(), errc::cancelled));
  EXPECT_TRUE(eventually([&] { return first.status().waiting == 0; }));
  pull = reader.in.pull();
  reader.node.reset();
  EXPECT_TRUE(fails_with(pull.get(), errc::cancelled, "runtime"));
  EXPECT_TRUE(fails_with(reader.in.pull().get(), errc::cancelled));
}

TEST_P(versions, a_closed_publisher_is_stale) {
  step(1);
  ASSERT_TRUE(reader.gets(reader.in.pull(), 1));
  must(second.out.close().get());
  EXPECT_TRUE(fails_with(reader.in.pull(2).get(), errc::stale_handle));
  EXPECT_TRUE(fails_with(second.out.publish(2).get(), errc::cancelled));
}

TEST(publisher, refuses_numbers_that_do_not_rise_and_a_missing_retract) {
  trainer own{start_node(), zero_copy};
  own.step(2);
  EXPECT_TRUE(fails_with(own.out.publish(3).get(), errc::invalid_argument, "call retract"));
  must(own.out.retract().get());
  EXPECT_TRUE(fails_with(own.out.publish(2).get(), errc::invalid_argument, "not above 2"));
  EXPECT_TRUE(fails_with(own.out.publish(-1).get(), errc::invalid_argument));
  EXPECT_TRUE(fails_with(own.node->make_publisher(own.tensors, zero_copy, {.type = dtype::bf16}),
                         errc::invalid_argument, "only snapshots"));
  EXPECT_TRUE(fails_with(own.node->make_subscriber({}, own.tensors), errc::invalid_argument));
}

TEST(publisher, a_version_that_was_never_retracted_is_served_no_more) {
  trainer own{start_node(), zero_copy};
  generator reader{start_node(), {own.out.handle()}};
  own.step(1);
  fill(own.tensors.front().memory, 2);
  ASSERT_FALSE(own.out.publish(2).get());
  EXPECT_TRUE(fails_with(reader.in.pull(1).get(), errc::version_gone));
}

TEST(publisher, retract_waits_for_a_reader_until_max_hold_ends_its_lease) {
  trainer ahead{start_node(), zero_copy, {0, 2}, {.max_hold = 600ms}};
  trainer behind{start_node(), zero_copy, {1, 2}};
  generator reader{start_node(), {ahead.out.handle(), behind.out.handle()}};
  ahead.step(1);
  auto pull = reader.in.pull(1);
  ASSERT_TRUE(eventually([&] { return ahead.status().leases == 1; }));
  auto retracted = ahead.out.retract();
  EXPECT_TRUE(ahead.status().offered.empty());
  must(retracted.get());
  EXPECT_EQ(ahead.status().revoked_leases, 1);
  EXPECT_TRUE(fails_with(pull.get(), errc::version_gone, "max_hold"));
}

TEST(publisher, memory_that_a_reader_was_cut_off_from_is_stale_once_it_may_be_freed) {
  trainer ahead{start_node(), zero_copy, {0, 2}, {.max_hold = 600ms}};
  trainer behind{start_node(), zero_copy, {1, 2}};
  generator reader{start_node(), {ahead.out.handle(), behind.out.handle()}};
  auto buffers = [&] { return ahead.node->statistics().buffers; };
  ahead.step(1);
  must(ahead.out.retract().get());
  EXPECT_GT(buffers(), 0);
  ahead.step(2);
  auto pull = reader.in.pull(2);
  ASSERT_TRUE(eventually([&] { return ahead.status().leases == 1; }));
  must(ahead.out.retract().get());
  EXPECT_EQ(buffers(), 0);
  ahead.step(3);
  behind.step(3);
  EXPECT_TRUE(reader.gets(reader.in.pull(3), 3));
}

TEST(publisher, snapshots_keep_a_leased_version_and_never_wait) {
  trainer ahead{start_node(), snapshot, {0, 2}, {.max_hold = 1h}};
  trainer behind{start_node(), snapshot, {1, 2}};
  generator reader{start_node(), {ahead.out.handle(), behind.out.handle()}};
  ahead.step(1);
  auto pull = reader.in.pull(1);
  ASSERT_TRUE(eventually([&] { return ahead.status().leases == 1; }));
  for (int64_t version = 2; version <= 9; ++version)
    ahead.step(version);
  EXPECT_EQ(ahead.status().offered, (std::vector<int64_t>{1, 9}));
  behind.step(1);
  EXPECT_TRUE(reader.gets(pull, 1));
}

TEST(publisher, snapshots_give_the_newest_that_all_ranks_have) {
  trainer ahead{start_node(), snapshot, {0, 2}};
  trainer behind{start_node(), snapshot, {1, 2}};
  generator reader{start_node(), {ahead.out.handle(), behind.out.handle()}};
  ahead.step(1);
  behind.step(1);
  ahead.step(2);
  EXPECT_TRUE(reader.gets(reader.in.pull(), 1));
}

TEST(publisher, a_function_is_read_again_at_each_publish) {
  for (auto mode : {zero_copy, snapshot}) {
    auto node = start_node();
    weights now{{"w", must(view::allocate(dtype::f32, {8}))}};
    auto out = must(node->make_publisher([&] { return expected<weights>{now}; }, mode));
    weights live{{"w", must(view::allocate(dtype::f32, {8}))}};
    auto in = must(node->make_subscriber({out.handle()}, live));
    for (int64_t version : {1, 2, 3}) {
      must(out.retract().get());
      now = {{"w", must(view::allocate(version == 3 ? dtype::f64 : dtype::f32, {8}))}};
      fill(now.front().memory, version);
      must(out.publish(version).get());
      EXPECT_EQ(must(in.pull().get()), version);
      EXPECT_EQ(values_in(live), std::set{version});
    }
  }
}

} // namespace
} // namespace shardwire::test
