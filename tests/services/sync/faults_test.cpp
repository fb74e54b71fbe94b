#include "services/sync/remote.hpp"

namespace shardwire::test {
namespace {

class restart : public ::testing::TestWithParam<const char*> {
protected:
  void SetUp() override {
    survivor.step(5);
    victim.call("step", {{"version", 5}});
  }

  /// On the same port, with other weights under the same number.
  publisher_handle restart_victim() {
    victim.kill();
    auto again = options;
    again.listen = to_string(old_handle.owner.endpoints.front());
    victim = remote{again};
    auto made = victim.train(zero_copy, {1, 2}, "rank 1");
    victim.call("step", {{"version", 5}, {"value", 50}});
    return made;
  }

  void step_both(int64_t version) {
    survivor.step(version);
    victim.call("step", {{"version", version}});
  }

  settings options{.transport = GetParam()};
  trainer survivor{start_node(options), zero_copy, {0, 2}};
  remote victim{options};
  publisher_handle old_handle = victim.train(zero_copy, {1, 2}, "rank 1");
};

INSTANTIATE_TEST_SUITE_P(all, restart, ::testing::Values("shm", "tcp"));

TEST_P(restart, an_old_handle_fails_and_a_new_one_is_never_mixed_with_the_old_version) {
  generator reader{start_node(options), {survivor.out.handle(), old_handle}};
  ASSERT_TRUE(reader.gets(reader.in.pull(), 5));
  std::vector sources{survivor.out.handle(), restart_victim()};
  EXPECT_TRUE(fails_with(reader.in.pull().get(), errc::stale_handle));
  must(reader.in.set_sources(sources));
  generator newcomer{start_node(options), sources};
  for (auto* one : {&reader, &newcomer}) {
    EXPECT_TRUE(fails_with(one->in.pull(5).get(), errc::version_gone, "restarted"));
    EXPECT_TRUE(fails_with(one->in.pull({}, 2s).get(), errc::deadline, "restarted"));
  }
  step_both(6);
  EXPECT_TRUE(reader.gets(reader.in.pull(), 6));
}

TEST_P(restart, a_name_finds_the_rank_again_within_one_pull) {
  generator reader{start_node(options),
                   {survivor.out.handle(), publisher_handle::named(old_handle.owner, "rank 1")}};
  ASSERT_TRUE(reader.gets(reader.in.pull(), 5));
  victim.kill();
  auto pull = reader.in.pull();
  restart_victim();
  EXPECT_FALSE(pull.wait_for(500ms));
  step_both(6);
  EXPECT_TRUE(reader.gets(pull, 6));
  EXPECT_EQ(reader.in.last_pull().plans, 1);
}

TEST_P(restart, a_number_that_all_ranks_publish_again_is_not_skipped_as_held) {
  generator reader{start_node(options), {survivor.out.handle(), old_handle}};
  ASSERT_TRUE(reader.gets(reader.in.pull(), 5));
  trainer other{start_node(options), zero_copy, {0, 2}};
  other.step(5, 50);
  must(reader.in.set_sources({other.out.handle(), restart_victim()}));
  EXPECT_TRUE(reader.gets(reader.in.pull(5), 5, 50));
}

TEST_P(restart, generator_ranks_that_read_different_ranks_do_not_mix_them_either) {
  auto top = [](int64_t rank) {
    return weights{weight::shard_at("rows", must(view::allocate(dtype::f32, {32, 64})), {64, 64},
                                    {32 * rank, 0})};
  };
  auto node = start_node(options);
  std::vector sources{survivor.out.handle(), publisher_handle::named(old_handle.owner, "rank 1")};
  auto right = must(node->make_subscriber(sources, top(1), {.ignore = {"*"}}));
  must(right.pull(5).get());
  restart_victim();
  EXPECT_TRUE(fails_with(right.pull(5).get(), errc::version_gone, "restarted"));
  auto newcomer = must(node->make_subscriber(sources, top(1), {.ignore = {"*"}}));
  step_both(6);
  EXPECT_EQ(must(right.pull(6).get()), 6);
  survivor.step(7);
  restart_victim();
  victim.call("step", {{"version", 7}});
  for (const auto& one : {right, newcomer})
    EXPECT_TRUE(fails_with(one.pull(7).get(), errc::version_gone, "restarted"));
}

TEST_P(restart, it_is_noticed_though_nobody_had_pulled) {
  step_both(6);
  std::vector sources{survivor.out.handle(), restart_victim()};
  victim.call("step", {{"version", 6}, {"value", 60}});
  generator reader{start_node(options), sources};
  EXPECT_TRUE(fails_with(reader.in.pull(6).get(), errc::version_gone, "restarted"));
}

TEST_P(restart, a_frozen_replica_fails_one_pull_and_is_then_done_without) {
  trainer replica{start_node(options), zero_copy, {1, 2}};
  replica.step(5);
  generator reader{start_node(options), {survivor.out.handle(), old_handle, replica.out.handle()}};
  ASSERT_TRUE(reader.gets(reader.in.pull(), 5));
  victim.freeze();
  survivor.step(6);
  replica.step(6);
  EXPECT_TRUE(fails_with(reader.in.pull({}, 2s).get(), errc::deadline));
  EXPECT_TRUE(reader.gets(reader.in.pull({}, 10s), 6));
}

TEST(replicas, turning_to_another_is_not_taken_for_a_restart) {
  auto node = start_node();
  auto half = [&](int64_t first) {
    return must(node->make_publisher(
        weights{weight::shard_at("w", must(view::allocate(dtype::f32, {1})), {2}, {first})},
        zero_copy));
  };
  for (int round = 0; round < 16; ++round) { // Which replica is read is left to chance.
    std::vector ranks{half(0), half(1), half(1)};
    for (const auto& one : ranks)
      must(one.publish(1).get());
    auto in = must(node->make_subscriber({ranks[0].handle(), ranks[1].handle(), ranks[2].handle()},
                                         {{"w", must(view::allocate(dtype::f32, {2}))}}));
    must(in.pull(1).get());
    must(ranks[1].close().get());
    ASSERT_EQ(must(in.pull(1).get()), 1);
  }
}

TEST_P(restart, a_frozen_rank_fails_the_pull_in_time_and_the_next_one_works) {
  generator reader{start_node(options), {survivor.out.handle(), old_handle}};
  ASSERT_TRUE(reader.gets(reader.in.pull(), 5));
  step_both(6);
  victim.freeze();
  EXPECT_TRUE(
      fails_with(reader.in.pull({}, 2s).get(), errc::deadline, to_string(old_handle.owner)));
  EXPECT_EQ(reader.in.version(), std::nullopt);
  EXPECT_TRUE(eventually([&] { return survivor.status().leases == 0; }));
  victim.resume();
  EXPECT_TRUE(reader.gets(reader.in.pull(), 6));
}

TEST_P(restart, a_dead_replica_is_done_without) {
  trainer replica{start_node(options), zero_copy, {1, 2}};
  replica.step(5);
  generator reader{start_node(options), {survivor.out.handle(), old_handle, replica.out.handle()}};
  ASSERT_TRUE(reader.gets(reader.in.pull(), 5));
  victim.kill();
  survivor.step(6);
  replica.step(6);
  EXPECT_TRUE(reader.gets(reader.in.pull(), 6));
}

class mid_pull : public ::testing::TestWithParam<bool> {
protected:
  /// Kills or freezes the peer once the reader has had some bytes.
  void strike(remote& peer, const generator& reader) {
    ASSERT_TRUE(eventually([&] { return received(reader) > 0; }));
    GetParam() ? peer.kill() : peer.freeze();
  }

  static int64_t received(const generator& reader) {
    return reader.node->statistics().bytes_by_transport["tcp"];
  }

  settings options{.transport = "tcp", .max_hold = 3s};
  part large{.side = 4096};
};

INSTANTIATE_TEST_SUITE_P(killed, mid_pull, ::testing::Bool());

TEST_P(mid_pull, losing_a_relay_loses_nothing) {
  trainer source{start_node(options), zero_copy, large};
  source.step(1);
  remote relay{options};
  relay.generate({source.out.handle()}, large);
  ASSERT_EQ(relay.call("pull"), 1);
  generator reader{start_node(options), {source.out.handle()}, large};
  auto pull = reader.in.pull();
  strike(relay, reader);
  EXPECT_TRUE(reader.gets(pull, 1));
  // What the relay had sent either counts as relayed, or was fetched again.
  auto relayed = reader.in.last_pull().relayed_bytes;
  EXPECT_GT(relayed + received(reader), bytes_in(reader.tensors)) << "the relay was never read";
  EXPECT_LT(relayed, bytes_in(reader.tensors)) << "the relay was lost after the pull";
}

TEST_P(mid_pull, losing_the_trainer_leaves_no_version_and_quiet_memory) {
  remote source{options};
  generator reader{start_node(options), {source.train(zero_copy, large)}, large};
  source.call("step", {{"version", 1}});
  auto pull = reader.in.pull({}, 8s);
  strike(source, reader);
  EXPECT_TRUE(
      fails_with(pull.get(), GetParam() ? errc::peer_lost : errc::deadline, "partly overwritten"));
  EXPECT_EQ(reader.in.version(), std::nullopt);
  for (const auto& one : reader.tensors)
    fill(one.memory, -1);
  if (!GetParam())
    source.resume();
  std::this_thread::sleep_for(200ms);
  EXPECT_EQ(values_in(reader.tensors), std::set<int64_t>{-1});
}

TEST(relay, a_frozen_reader_does_not_keep_it_from_the_next_version) {
  settings options{.transport = "tcp", .max_hold = 1h};
  part large{.side = 4096};
  trainer source{start_node(options), publish_mode::snapshot, large};
  generator relay{start_node(options), {source.out.handle()}, large};
  source.step(1);
  must(relay.in.pull().get());
  remote reader{options};
  reader.generate({source.out.handle()}, large);
  reader.call("keep_pulling", {{"staged", false}});
  ASSERT_TRUE(eventually([&] { return reader.call("report")["received"] > 0; }));
  reader.freeze();
  source.step(2);
  EXPECT_TRUE(relay.gets(relay.in.pull({}, 20s), 2));
}

TEST(shutdown, an_actor_system_ends_though_farewells_are_still_unsent) {
  trainer source{start_node(), publish_mode::snapshot};
  source.step(1);
  for (int round = 0; round < 50; ++round) {
    auto node = start_node();
    std::vector<generator> readers;
    readers.reserve(8);
    for (int i = 0; i < 8; ++i)
      must(readers.emplace_back(node, std::vector{source.out.handle()}).in.pull().get());
  }
  EXPECT_TRUE(eventually([&] { return source.status().leases == 0; }));
}

TEST(leases, a_reader_that_outlives_its_lease_never_succeeds_with_what_it_read) {
  settings options{.transport = "shm", .max_hold = 200ms};
  part large{.side = 4096};
  trainer source{start_node(options), zero_copy, large};
  remote reader{options};
  reader.generate({source.out.handle()}, large);
  reader.call("keep_pulling", {{"staged", false}});
  int64_t version = 0;
  const std::array pauses{5ms, 20ms, 40ms};
  // A freeze may fall between two pulls, so this goes on until one has caught a lease.
  for (size_t round = 0; round < 3 || (round < 60 && source.status().revoked_leases == 0);
       ++round) {
    source.step(++version);
    std::this_thread::sleep_for(pauses[round % pauses.size()]);
    reader.freeze();
    source.step(++version);
    auto before = source.status().revoked_leases;
    reader.resume();
    ASSERT_TRUE(eventually([&] { return reader.call("report")["done"] >= version / 2; }));
    EXPECT_EQ(source.status().revoked_leases, before);
  }
  EXPECT_GT(source.status().revoked_leases, 0);
  EXPECT_EQ(reader.call("report")["problems"], json::array());
}

} // namespace
} // namespace shardwire::test
