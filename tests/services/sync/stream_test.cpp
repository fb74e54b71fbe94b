// Streams, on each back end, and renaming.

#include <deque>

#include "services/sync/remote.hpp"
#include "support/each_transport.hpp"
#include "support/tensors.hpp"
#include "transport/fake_verbs/fake_verbs.hpp"

namespace shardwire::test {
namespace {

constexpr int64_t stream_budget = 64 << 10;

/// What a stream gave, and how it ended.
struct drained {
  explicit drained(const weight_stream& stream, size_t most = SIZE_MAX) {
    while (tensors.size() < most) {
      auto next = stream.next().get(60s);
      if (!next)
        end = unexpected{next.error()};
      if (!next || !*next)
        return;
      tensors.push_back({(*next)->name, (*next)->memory});
    }
  }

  weights tensors;
  expected<void> end;
};

renamer by_table(const std::map<std::string, std::string>& table) {
  return [table](const std::vector<std::string>& names) {
    std::vector<std::optional<std::string>> given;
    given.reserve(names.size());
    for (const auto& one : names)
      given.push_back(table.contains(one) ? std::optional{table.at(one)} : std::nullopt);
    return given;
  };
}

class streams : public ::testing::TestWithParam<std::string> {
protected:
  static constexpr size_t layers = 50;

  void SetUp() override {
    if (GetParam() == "fake_verbs") {
      nics.emplace(std::vector<fake_nic>{{"fake0"}});
      options.transport = "verbs";
    }
    const char* required = std::getenv("SHARDWIRE_TEST_REQUIRE");
    if (auto started = engine::start(options);
        !started && (required == nullptr || required != options.transport))
      GTEST_SKIP() << started.error().cause;
    host = start_node(options);
    guest = start_node(options);
    for (size_t i = 0; i < layers; ++i)
      model.push_back({"layer." + std::to_string(i), must(view::allocate(dtype::f32, {32, 32}))});
    set_all(1);
  }

  void set_all(int64_t value) const {
    for (const auto& one : model)
      fill(one.memory, value);
  }

  const publisher& offer(const weights& tensors, publish_mode mode = zero_copy,
                         const publisher_options& how = {}) {
    must(ranks.emplace_back(must(host->make_publisher(tensors, mode, how))).publish(1).get());
    return ranks.back();
  }

  /// Two ranks. Even layers are cut by rows, and odd ones by columns, which are packed.
  void offer_shards(publish_mode mode, const publisher_options& how = {}) {
    for (int64_t first : {0, 16}) {
      weights shards;
      for (size_t i = 0; i < layers; ++i)
        shards.push_back(weight::shard_at(model[i].name,
                                          must(model[i].memory.slice(i % 2, first, first + 16)),
                                          {32, 32}, i % 2 == 0 ? dims{first, 0} : dims{0, first}));
      offer(shards, mode, how);
    }
  }

  std::vector<publisher_handle> handles() const {
    std::vector<publisher_handle> all;
    all.reserve(ranks.size());
    for (const auto& one : ranks)
      all.push_back(one.handle());
    return all;
  }

  expected<weight_stream> open(const stream_options& how = {}) const {
    return guest->stream(handles(), how).get(60s);
  }

  int64_t leases() const {
    int64_t count = 0;
    for (const auto& one : ranks)
      count += must(one.status().get()).leases;
    return count;
  }

  static void expect_cut_short(const drained& got, errc code) {
    EXPECT_TRUE(fails_with(got.end, code));
    EXPECT_LT(got.tensors.size(), layers);
    EXPECT_TRUE(got.tensors.empty() || values_in(got.tensors) == std::set<int64_t>{1});
  }

  settings options{.token = "test", .transport = GetParam(), .staging_budget = stream_budget};
  std::optional<fake_verbs> nics;
  node_ptr host;
  node_ptr guest;
  weights model;
  std::deque<publisher> ranks;
};

INSTANTIATE_TEST_SUITE_P(all, streams, ::testing::Values("shm", "tcp", "verbs", "fake_verbs"),
                         each_transport::name);

TEST_P(streams, give_whole_tensors_in_the_order_of_the_layers) {
  for (size_t i = 0; i < layers; ++i)
    filled(model[i].memory, i);
  for (auto mode : {zero_copy, snapshot}) {
    ranks.clear();
    offer_shards(mode);
    auto stream = must(open());
    drained got{stream};
    must(got.end);
    ASSERT_EQ(got.tensors.size(), layers);
    for (size_t i = 0; i < layers; ++i) {
      EXPECT_EQ(got.tensors[i].name, model[i].name);
      EXPECT_TRUE(bytes_of(got.tensors[i].memory) == bytes_of(model[i].memory)) << i;
    }
    EXPECT_EQ(stream.version(), 1);
    EXPECT_EQ(stream.report().moved.useful_bytes, bytes_in(model));
    EXPECT_TRUE(mode == snapshot || stream.report().packed_bytes > 0);
    EXPECT_EQ(stream.report().plans, 1);
    EXPECT_EQ(leases(), 0);
    must(stream.close().get());
    EXPECT_FALSE(must(stream.next().get()));
  }
}

TEST_P(streams, give_random_parts_as_they_were_listed) {
  for (size_t i = 0; i < layers; ++i)
    filled(model[i].memory, i);
  offer_shards(zero_copy);
  auto random = seeded_random();
  std::vector<tensor_part> parts;
  weights wanted;
  for (int i = 0; i < 300; ++i) {
    const auto& whole = model[pick(random, 0, 5)];
    dims offset{pick(random, 0, 31), pick(random, 0, 31)};
    dims shape{pick(random, 0, 32 - offset[0]), pick(random, 0, 32 - offset[1])};
    parts.push_back({whole.name, {offset, shape}});
    wanted.push_back({whole.name, must(whole.memory.block(offset, shape))});
  }
  auto stream = must(open({.parts = parts}));
  drained got{stream};
  ASSERT_EQ(got.tensors.size(), wanted.size());
  for (size_t i = 0; i < wanted.size(); ++i) {
    EXPECT_EQ(got.tensors[i].name, wanted[i].name);
    EXPECT_EQ(got.tensors[i].memory.geometry.shape, wanted[i].memory.geometry.shape);
    EXPECT_TRUE(bytes_of(got.tensors[i].memory) == elements_of(wanted[i].memory)) << i;
  }
  EXPECT_EQ(stream.report().moved.useful_bytes, bytes_in(wanted));
}

TEST_P(streams, fetch_ahead_within_the_budget_and_a_larger_tensor_only_when_asked) {
  auto large = filled(must(view::allocate(dtype::u8, {(3 << 20) + 5})), 1);
  model.push_back({"output", large});
  offer(model);
  auto stream = must(open());
  auto fetched = [&] { return stream.report().moved.useful_bytes; };
  EXPECT_TRUE(eventually([&] { return fetched() > stream_budget / 2; }));
  for (size_t taken = 0; taken < layers; ++taken) {
    EXPECT_LE(fetched() - static_cast<int64_t>(taken) * 4096, stream_budget);
    std::weak_ptr<void> memory = must(stream.next().get())->memory.owner;
    EXPECT_TRUE(eventually([&] { return memory.expired(); }));
  }
  std::this_thread::sleep_for(50ms);
  EXPECT_EQ(fetched(), layers * 4096);
  EXPECT_TRUE(bytes_of(must(stream.next().get())->memory) == bytes_of(large));
}

TEST_P(streams, hold_up_retract_until_the_last_byte) {
  offer_shards(zero_copy);
  auto stream = must(open());
  auto retracted = ranks[0].retract();
  drained first{stream, 10};
  EXPECT_FALSE(retracted.wait_for(50ms));
  drained rest{stream};
  must(rest.end);
  must(retracted.get(60s));
  EXPECT_EQ(rest.tensors.size(), layers - 10);
}

TEST_P(streams, lose_their_version_after_max_hold_and_never_mix) {
  offer_shards(zero_copy, {.max_hold = 100ms});
  auto stream = must(open());
  for (const auto& one : ranks)
    must(one.retract().get());
  set_all(2);
  for (const auto& one : ranks)
    must(one.publish(2).get());
  expect_cut_short(drained{stream}, errc::version_gone);
  EXPECT_TRUE(fails_with(stream.next().get(), errc::version_gone));
  EXPECT_EQ(values_in(drained{must(open())}.tensors), std::set<int64_t>{2});
}

TEST_P(streams, keep_their_snapshot_while_others_rotate_unless_it_is_the_only_slot) {
  for (int slots : {2, 1}) {
    ranks.clear();
    set_all(1);
    offer_shards(snapshot, {.slots = slots});
    auto stream = must(open());
    for (int64_t version = 2; version < 6; ++version) {
      set_all(version);
      for (const auto& one : ranks)
        must(one.publish(version).get());
    }
    drained got{stream};
    if (slots == 1) {
      expect_cut_short(got, errc::version_gone);
    } else {
      must(got.end);
      EXPECT_EQ(values_in(got.tensors), std::set<int64_t>{1});
    }
  }
}

TEST_P(streams, never_give_a_tensor_that_was_written_with_no_retract) {
  offer(model);
  auto stream = must(open());
  fill(model[31].memory, 2);
  drained got{stream};
  expect_cut_short(got, errc::mismatch);
  EXPECT_EQ(got.end.error().tensors, std::vector<std::string>{"layer.31"});
}

TEST_P(streams, refuse_replicas_that_differ_before_the_first_tensor) {
  offer(model, snapshot, {.replicated = {"*"}});
  fill(model.back().memory, 2);
  offer(model, snapshot, {.replicated = {"*"}});
  EXPECT_TRUE(fails_with(open(), errc::mismatch, "replica differs"));
  EXPECT_TRUE(eventually([&] { return leases() == 0; }));
}

TEST_P(streams, end_their_leases_when_closed_dropped_or_cancelled) {
  offer_shards(zero_copy);
  {
    auto dropped = must(open());
    EXPECT_EQ(leases(), 2);
  }
  EXPECT_TRUE(eventually([&] { return leases() == 0; }));
  auto closed = must(open());
  must(closed.close().get());
  EXPECT_TRUE(eventually([&] { return leases() == 0; }));
  EXPECT_TRUE(fails_with(closed.next().get(), errc::cancelled, "before its last tensor"));
  must(ranks[0].retract().get());
  must(ranks[0].publish(2).get());
  auto waiting = guest->stream(handles());
  EXPECT_TRUE(eventually([&] { return must(ranks[0].status().get()).leases == 1; }));
  waiting.cancel();
  EXPECT_TRUE(fails_with(waiting.get(), errc::cancelled));
  EXPECT_TRUE(eventually([&] { return leases() == 0; }));
}

TEST_P(streams, that_rest_leave_the_rings_to_others) {
  offer_shards(zero_copy);
  std::vector<weight_stream> resting;
  for (int i = 0; i < 8; ++i)
    EXPECT_EQ((drained{resting.emplace_back(must(open())), 2}.tensors.size()), 2);
  for (const auto& one : resting)
    must(drained{one}.end);
}

TEST_P(streams, let_a_stage_go_on_once_its_layers_have_been_read) {
  offer({model.begin(), model.begin() + 5});
  offer({model.begin() + 5, model.end()});
  auto stream = must(open());
  drained first{stream, 5};
  must(ranks[0].retract().get(60s));
  must(ranks[0].close().get());
  drained rest{stream};
  must(rest.end);
  EXPECT_EQ(rest.tensors.size(), layers - 5);
}

TEST_P(streams, miss_the_tensors_of_a_stage_that_ends_while_they_wait) {
  offer({model.begin(), model.begin() + 5});
  offer({model.begin() + 5, model.end()});
  auto waiting = guest->stream(handles(), {.version = 2});
  EXPECT_TRUE(eventually([&] { return must(ranks[1].status().get()).waiting == 1; }));
  must(ranks[1].close().get());
  must(ranks[0].retract().get());
  must(ranks[0].publish(2).get());
  auto opened = waiting.get(60s);
  // Dialling again may still find the publisher's actor as it ends.
  EXPECT_TRUE(fails_with(opened, errc::stale_handle) || fails_with(opened, errc::peer_lost));
}

TEST_P(streams, list_the_tensors_of_the_version_that_they_get) {
  weights offered{model[0]};
  ranks.push_back(must(host->make_publisher([&] { return expected<weights>{offered}; }, snapshot)));
  auto waiting = guest->stream(handles());
  EXPECT_TRUE(eventually([&] { return must(ranks[0].status().get()).waiting == 1; }));
  offered = model;
  must(ranks[0].publish(1).get());
  EXPECT_EQ(drained{must(waiting.get(60s))}.tensors.size(), layers);
}

TEST_P(streams, and_subscribers_leave_spare_tensors_unread) {
  offer({model[0], {"layer.0.$spare.note", model[1].memory}});
  EXPECT_EQ(drained{must(open())}.tensors.size(), 1);
  weights copy{{"layer.0", must(view::allocate(dtype::f32, {32, 32}))}};
  EXPECT_EQ(must(must(guest->make_subscriber(handles(), copy)).pull().get(60s)), 1);
}

TEST_P(streams, and_subscribers_rename_alike) {
  fill(model[1].memory, 7);
  offer_shards(zero_copy);
  auto rename = by_table({{"layer.0", "layer.1"}, {"layer.1", "first"}, {"layer.2", "unread"}});
  drained got{must(open({.ignore = {"unread"}, .rename = rename}))};
  ASSERT_EQ(got.tensors.size(), 2);
  EXPECT_EQ(got.tensors[0].name, "first");
  EXPECT_EQ(values_in({got.tensors[0]}), std::set<int64_t>{7});
  for (const auto& one : got.tensors)
    fill(one.memory, 0);
  auto in = must(
      guest->make_subscriber(handles(), got.tensors, {.ignore = {"unread"}, .rename = rename}));
  must(in.pull().get());
  must(in.verify().get());
  EXPECT_EQ(values_in({got.tensors[0]}), std::set<int64_t>{7});
  EXPECT_EQ(values_in({got.tensors[1]}), std::set<int64_t>{1});
  EXPECT_TRUE(fails_with(open({.rename = by_table({{"layer.0", "x"}, {"layer.9", "x"}})}),
                         errc::plan, "both 'layer.0' and 'layer.9'"));
  auto forgetful = [](const auto&) { return std::vector<std::optional<std::string>>{}; };
  EXPECT_TRUE(fails_with(open({.rename = forgetful}), errc::invalid_argument, "one for each"));
}

TEST(renamed_weights, are_relayed_only_among_those_that_rename_alike) {
  weights offered{{"a", filled(must(view::allocate(dtype::u8, {4096})), 1)},
                  {"b", filled(must(view::allocate(dtype::u8, {4096})), 2)}};
  auto host = start_node("tcp");
  auto out = must(host->make_publisher(offered, snapshot));
  must(out.publish(1).get());
  std::vector<std::pair<node_ptr, subscriber>> readers;
  for (auto [source, relayed] : {std::pair{0, false}, {1, false}, {0, true}}) {
    auto node = start_node("tcp");
    auto live = must(view::allocate(dtype::u8, {4096}));
    auto in = must(node->make_subscriber({out.handle()}, {{"w", live}},
                                         {.rename = by_table({{offered[source].name, "w"}})}));
    must(in.pull().get());
    EXPECT_TRUE(bytes_of(live) == bytes_of(offered[source].memory));
    EXPECT_EQ(in.last_pull().relayed_bytes > 0, relayed);
    readers.emplace_back(node, in);
  }
}

class stream_faults : public ::testing::TestWithParam<const char*> {
protected:
  void SetUp() override {
    survivor.step(5);
    victim.call("step", {{"version", 5}});
  }

  // Each matrix is larger than the budget, so none is fetched ahead.
  settings options{.transport = GetParam(), .staging_budget = stream_budget};
  trainer survivor{start_node(options), zero_copy, {0, 2, 256}};
  remote victim{options};
  peer_id address = victim.train(zero_copy, {1, 2, 256}, "rank 1").owner;
  std::vector<publisher_handle> sources{survivor.out.handle(),
                                        publisher_handle::named(address, "rank 1")};
  node_ptr guest = start_node(options);
};

INSTANTIATE_TEST_SUITE_P(all, stream_faults, ::testing::Values("shm", "tcp"));

TEST_P(stream_faults, a_rank_that_restarts_under_its_name_ends_the_stream) {
  auto stream = must(guest->stream(sources).get());
  EXPECT_EQ(values_in(drained{stream, 1}.tensors), std::set<int64_t>{5});
  victim.kill();
  options.listen = to_string(address.endpoints.front());
  victim = remote{options};
  victim.train(zero_copy, {1, 2, 256}, "rank 1");
  victim.call("step", {{"version", 5}, {"value", 50}});
  drained rest{stream};
  EXPECT_TRUE(fails_with(rest.end, errc::peer_lost));
  EXPECT_TRUE(rest.tensors.empty());
  EXPECT_TRUE(
      fails_with(guest->stream(sources, {.version = 5}).get(), errc::version_gone, "restarted"));
  survivor.step(6);
  victim.call("step", {{"version", 6}});
  EXPECT_EQ(values_in(drained{must(guest->stream(sources).get())}.tensors), std::set<int64_t>{6});
}

TEST_P(stream_faults, a_frozen_rank_ends_it_in_time_and_frees_the_others) {
  auto stream = must(guest->stream(sources, {.timeout = 2s}).get());
  victim.freeze();
  drained got{stream};
  ASSERT_TRUE(fails_with(got.end, errc::deadline, "still being read"));
  EXPECT_NE(got.end.error().peer, to_string(survivor.node->address()));
  EXPECT_TRUE(eventually([&] { return survivor.status().leases == 0; }));
}

} // namespace
} // namespace shardwire::test
