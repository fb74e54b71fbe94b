// Mistakes on the trainer's side, which fail the pull.

#include "services/sync/cast.hpp"
#include "support/tensors.hpp"

namespace shardwire::test {
namespace {

view filled_with(int64_t value, const dims& shape, dtype type = dtype::f32) {
  auto made = must(view::allocate(type, shape));
  fill(made, value);
  return made;
}

class slips : public ::testing::Test {
protected:
  void offer(const weights& tensors, publish_mode mode = zero_copy,
             const publisher_options& options = {.replicated = {"*"}}) {
    must(ranks.emplace_back(must(host->make_publisher(tensors, mode, options))).publish(1).get());
  }

  subscriber subscribe(const weights& live) const {
    std::vector<publisher_handle> sources;
    sources.reserve(ranks.size());
    for (const auto& one : ranks)
      sources.push_back(one.handle());
    return must(guest->make_subscriber(sources, live));
  }

  node_ptr host = start_node();
  node_ptr guest = start_node();
  std::vector<publisher> ranks;
  const dims large{1024, 1024};
};

TEST_F(slips, a_write_with_no_retract_fails_every_pull_of_that_version) {
  weights offered{{"kept", filled_with(1, large)}, {"stepped", filled_with(1, large)}};
  offer(offered);
  fill(must(offered[1].memory.slice(0, 500, 540)), 2);
  weights live{{"kept", filled_with(0, large)}, {"stepped", filled_with(0, large)}};
  auto in = subscribe(live);
  for (int i = 0; i < 2; ++i) {
    auto pulled = in.pull().get();
    ASSERT_TRUE(fails_with(pulled, errc::mismatch, "call retract"));
    EXPECT_EQ(pulled.error().tensors, std::vector<std::string>{"stepped"});
    EXPECT_EQ(pulled.error().peer, to_string(host->address()));
    EXPECT_EQ(in.version(), std::nullopt);
  }
  must(ranks[0].retract().get());
  must(ranks[0].publish(2).get());
  EXPECT_EQ(must(in.pull().get()), 2);
  EXPECT_EQ(values_in({live[1]}), (std::set<int64_t>{1, 2}));
}

TEST_F(slips, a_write_counter_shows_one_changed_element) {
  auto counter = std::make_shared<uint32_t>(7);
  weight counted{.name = "w", .memory = filled_with(1, large), .write_counter = counter};
  offer({counted});
  auto in = subscribe({{"w", filled_with(0, large)}});
  must(in.pull().get());
  must(in.invalidate().get());
  change_one_element(counted.memory);
  ++*counter;
  EXPECT_TRUE(fails_with(in.pull().get(), errc::mismatch, "call retract"));
}

TEST_F(slips, a_snapshot_is_not_harmed_by_later_writes) {
  auto counter = std::make_shared<uint32_t>(0);
  weight counted{.name = "w", .memory = filled_with(1, {64}), .write_counter = counter};
  offer({counted}, snapshot);
  fill(counted.memory, 2);
  ++*counter;
  weights live{{"w", filled_with(0, {64})}};
  must(subscribe(live).pull().get());
  EXPECT_EQ(values_in(live), std::set<int64_t>{1});
}

TEST_F(slips, any_replica_that_differs_fails_the_pull_before_it_writes) {
  for (int odd_one = 0; odd_one < 4; ++odd_one) {
    ranks.clear();
    for (int rank = 0; rank < 4; ++rank) {
      weights held{{"equal", filled_with(1, {300})}, {"norm", filled_with(1, {300})}};
      if (rank == odd_one)
        change_one_element(held[1].memory);
      offer(held, rank % 2 == 0 ? zero_copy : snapshot);
    }
    weights live{{"equal", filled_with(0, {300})}, {"norm", filled_with(0, {300})}};
    auto pulled = subscribe(live).pull().get();
    ASSERT_TRUE(fails_with(pulled, errc::mismatch, "replica differs"));
    EXPECT_EQ(pulled.error().tensors, std::vector<std::string>{"norm"});
    EXPECT_EQ(values_in(live), std::set<int64_t>{0});
  }
}

TEST_F(slips, shards_that_overlap_must_agree_where_they_do) {
  for (int64_t shared_value : {1, 2}) {
    ranks.clear();
    auto lower = filled_with(1, {6, 8});
    fill(must(lower.slice(0, 0, 2)), shared_value);
    offer({weight::shard_at("w", filled_with(1, {4, 8}), {8, 8}, {0, 0})});
    offer({weight::shard_at("w", lower, {8, 8}, {2, 0})});
    auto pulled = subscribe({{"w", filled_with(0, {8, 8})}}).pull().get();
    EXPECT_TRUE(shared_value == 1 ? pulled.has_value() : fails_with(pulled, errc::mismatch));
  }
}

TEST_F(slips, replicas_whose_write_counters_move_apart_are_compared_in_full) {
  std::array counters{std::make_shared<uint32_t>(3), std::make_shared<uint32_t>(5)};
  std::array copies{filled_with(1, large), filled_with(1, large)};
  for (size_t i = 0; i < 2; ++i)
    offer({{.name = "w", .memory = copies[i], .write_counter = counters[i]}});
  auto in = subscribe({{"w", filled_with(0, large)}});
  EXPECT_EQ(must(in.pull().get()), 1);
  for (const auto& one : ranks)
    must(one.retract().get());
  change_one_element(copies[1]);
  ++*counters[1];
  for (const auto& one : ranks)
    must(one.publish(2).get());
  EXPECT_TRUE(fails_with(in.pull().get(), errc::mismatch, "replica differs"));
}

TEST_F(slips, a_narrowed_snapshot_fills_another_dtype_only_where_it_is_named) {
  auto head = filled_with(1001, {8}); // BF16 has 1000 and 1004.
  weights offered{{"body", filled_with(1, {8})}, {"head", head}, {"tied", head}};
  auto head_after = [&](const publisher_options& options, dtype type = dtype::f32) {
    ranks.clear();
    offer(offered, snapshot, options);
    auto live = must(view::allocate(type, {8}));
    return subscribe({{"body", must(view::allocate(dtype::bf16, {8}))}, {"head", live}})
        .pull()
        .get()
        .map([&](int64_t) { return *live.data<float>(); });
  };
  for (auto type : {dtype::f32, dtype::f64, dtype::f16})
    EXPECT_TRUE(fails_with(head_after({.type = dtype::bf16}, type), errc::plan, "`wide`"));
  EXPECT_EQ(must(head_after({.type = dtype::bf16, .wide = {"head"}})), 1001);
  EXPECT_EQ(must(head_after({.type = dtype::bf16, .wide = {"tied"}})), 1001);
  EXPECT_EQ(must(head_after({.type = dtype::bf16, .rounded = {"head"}})), 1000);
  EXPECT_EQ(must(head_after({.type = dtype::f64})), 1001);
}

} // namespace
} // namespace shardwire::test
