// Quantising at the shards, and deltas.

#include "services/sync/cast.hpp"
#include "services/sync/transform_scenarios.hpp"
#include "transport/fake_verbs/fake_verbs.hpp"

namespace shardwire::test {

namespace {

class transforms : public ::testing::TestWithParam<std::string> {
protected:
  fake_verbs nics{{{"fake0"}}};
  node_ptr host = start_node(GetParam());
  node_ptr guest = start_node(GetParam());
};

INSTANTIATE_TEST_SUITE_P(all, transforms, ::testing::Values("shm", "tcp", "verbs"));

TEST_P(transforms, quantising_at_the_shards_gives_the_bits_of_the_whole_tensor) {
  quantise_across_cuts(host, guest, on_host);
}

TEST_P(transforms, deltas_follow_a_cast_and_another_sharding) {
  send_deltas(host, guest, on_host);
}

class quantised_sync : public ::testing::Test {
protected:
  subscriber reader(const weights& live, quant_format format) const {
    return must(node->make_subscriber(trainers.handles, live, {.quantize = {{"*", format}}}));
  }

  const dims shape{256, 512};
  node_ptr node = start_node("tcp");
  view whole = random_weights(dtype::bf16, shape, 1);
  cut_trainers trainers{
      start_node("tcp"), whole,     {{{0, 0}, {100, 512}}, {{100, 0}, {156, 512}}},
      on_host,           zero_copy, {.deltas = true}};
};

TEST_F(quantised_sync, each_block_is_quantised_once_whoever_reads_it) {
  std::vector<subscriber> readers;
  for (const auto& region :
       {box::whole(shape), box::whole(shape), box{{0, 0}, {256, 256}}, box{{0, 256}, {256, 256}}})
    readers.push_back(reader(quantised_destinations({quant_format::nvfp4, shape, region}, on_host),
                             quant_format::nvfp4));
  for (int64_t version = 1; version <= 3; ++version) {
    trainers.publish(whole, version);
    for (const auto& one : readers)
      one.pull();
    for (const auto& one : readers)
      must(one.pull().get());
    EXPECT_EQ(must(trainers.out[0].status().get()).quantised_elements, version * 100 * 512);
  }
}

TEST_F(quantised_sync, deltas_are_of_the_codes) {
  auto live = quantised_destinations({quant_format::fp8_block, shape, box::whole(shape)}, on_host);
  auto in = reader(live, quant_format::fp8_block);
  for (int64_t version = 1; version <= 3; ++version) {
    nudge(whole, version);
    trainers.publish(whole, version);
    must(in.pull().get());
    EXPECT_TRUE(hold_quantised(live, whole, quant_format::fp8_block));
  }
  EXPECT_LT(in.last_pull().moved.wire_bytes * 20, live.front().memory.geometry.bytes());
}

TEST_F(quantised_sync, a_nan_at_a_neighbour_fails_the_pull_before_it_writes) {
  auto live =
      quantised_destinations({quant_format::fp8_block, shape, {{0, 0}, {64, 512}}}, on_host);
  auto in = reader(live, quant_format::fp8_block);
  trainers.publish(whole, 1);
  must(in.pull().get());
  auto bad = random_weights(dtype::bf16, shape, 2);
  bad.data<uint16_t>()[120 * 512] = bf16_nan;
  trainers.publish(bad, 2);
  EXPECT_TRUE(fails_with(in.pull().get(), errc::invalid_argument, "'w'"));
  EXPECT_TRUE(hold_quantised(live, whole, quant_format::fp8_block));
  trainers.publish(whole, 3);
  EXPECT_EQ(must(in.pull().get()), 3);
}

TEST_F(quantised_sync, codes_made_with_another_neighbour_are_not_served) {
  auto other = random_weights(dtype::bf16, shape, 2);
  other.data<uint16_t>()[120 * 512] = 0x7000; // Larger than any weight.
  cut_trainers strangers{node, other, {trainers.boxes[1]}, on_host, zero_copy};
  strangers.publish(other, 1);
  trainers.publish(whole, 1);
  auto destinations = [&] {
    return quantised_destinations({quant_format::fp8_block, shape, {{0, 0}, {64, 512}}}, on_host);
  };
  auto mistaken =
      must(node->make_subscriber({trainers.handles[0], strangers.handles[0]}, destinations(),
                                 {.quantize = {{"w", quant_format::fp8_block}}}));
  must(mistaken.pull().get());
  auto in = reader(destinations(), quant_format::fp8_block);
  EXPECT_TRUE(fails_with(in.pull().get(), errc::mismatch, "another reader had it quantised"));
}

TEST_F(quantised_sync, readers_with_other_rules_share_the_copy_that_deltas_are_found_against) {
  auto size = whole.geometry.elements();
  auto out =
      must(node->make_publisher(weights{{"v", random_weights(dtype::bf16, shape, 2)}, {"w", whole}},
                                zero_copy, {.deltas = true}));
  must(out.publish(1).get());
  auto live = quantised_destinations({quant_format::fp8_block, shape, box::whole(shape)}, on_host);
  for (auto names : {1, 2}) {
    auto in = must(node->make_subscriber(
        {out.handle()}, live, {.ignore = {"v"}, .quantize = {{"*", quant_format::fp8_block}}}));
    must(in.pull().get());
    EXPECT_LT(must(out.status().get()).delta_log_bytes, names * size * 101 / 100);
    for (auto one :
         quantised_destinations({quant_format::fp8_block, shape, box::whole(shape)}, on_host)) {
      one.name[0] = 'v';
      live.push_back(one);
    }
  }
}

TEST_F(quantised_sync, what_would_give_other_bits_is_a_plan_error) {
  auto refuses = [&](const weights& live, const std::vector<publisher_handle>& sources,
                     const std::string& words) {
    auto in = must(node->make_subscriber(
        sources, live, {.ignore = {"*"}, .quantize = {{"w", quant_format::fp8_block}}}));
    return fails_with(in.pull().get(), errc::plan, words);
  };
  auto live =
      quantised_destinations({quant_format::fp8_block, shape, {{0, 0}, {64, 512}}}, on_host);
  EXPECT_TRUE(refuses({live[0]}, trainers.handles, "'w_scale_inv'"));
  EXPECT_TRUE(refuses(live, {trainers.handles[0]}, "on which a scale depends"));
  auto narrow_scales = live;
  narrow_scales[1].memory = on_host(dtype::bf16, live[1].memory.geometry.shape);
  EXPECT_TRUE(refuses(narrow_scales, trainers.handles, "F32"));
  cut_trainers overlapping{
      node, whole, {{{0, 0}, {64, 512}}, box::whole(shape)}, on_host, zero_copy};
  EXPECT_TRUE(refuses(live, overlapping.handles, "overlap in part"));
  cut_trainers rounding{node,     on_host(dtype::f32, shape), {box::whole(shape)}, on_host,
                        snapshot, {.type = dtype::bf16}};
  EXPECT_TRUE(refuses(live, rounding.handles, "`rounded`"));
}

class delta_sync : public ::testing::TestWithParam<publish_mode> {
protected:
  static constexpr int64_t piece_bytes = 4 << 20;

  void step() {
    nudge(whole, ++version);
    trainers.publish(whole, version);
  }

  /// The bytes that a pull moved, which must have left the right ones.
  int64_t pull(std::optional<int64_t> wanted = {}) const {
    must(in.pull(wanted).get());
    EXPECT_TRUE(wanted || bytes_of(live) == bytes_of(whole));
    return in.last_pull().moved.wire_bytes;
  }

  int64_t version = 0;
  view whole = filled(on_host(dtype::bf16, {2048, 2048}), 1); // It has NaNs.
  cut_trainers trainers{start_node("shm"), whole,      {box::whole({2048, 2048})},
                        on_host,           GetParam(), {.deltas = true}};
  node_ptr node = start_node("shm");
  view live = on_host(dtype::bf16, {2048, 2048});
  subscriber in = must(node->make_subscriber(trainers.handles, {{"w", live}}));
};

INSTANTIATE_TEST_SUITE_P(all, delta_sync, ::testing::Values(zero_copy, snapshot));

TEST_P(delta_sync, a_wrong_base_or_a_dense_change_costs_its_own_piece_and_no_more) {
  step();
  EXPECT_EQ(pull(), 2 * piece_bytes);
  step();
  live.data<uint16_t>()[5] ^= 0x8000;
  auto moved = pull();
  EXPECT_TRUE(moved > piece_bytes && moved < piece_bytes * 101 / 100) << moved;
  filled(must(whole.slice(0, 1024, 2048)), 7);
  step();
  moved = pull();
  EXPECT_TRUE(moved > piece_bytes && moved < piece_bytes * 101 / 100) << moved;
  step();
  EXPECT_LT(pull(), piece_bytes / 50);
  EXPECT_LT(must(trainers.out[0].status().get()).delta_log_bytes, 2 * piece_bytes * 102 / 100);
}

TEST_P(delta_sync, a_reader_that_has_missed_versions_catches_up_by_deltas) {
  auto eager = must(node->make_subscriber(
      trainers.handles,
      {weight::shard_at("w", on_host(dtype::bf16, {2048, 100}), {2048, 2048}, {0, 7})}));
  step();
  pull();
  for (int missed : {1, 4, 2}) {
    for (int i = 0; i < missed; ++i) {
      step();
      must(eager.pull().get());
    }
    step();
    EXPECT_LT(pull(), piece_bytes / 10);
    must(eager.pull().get());
    must(eager.verify().get());
  }
}

TEST_P(delta_sync, a_commit_refuses_a_base_that_has_changed_and_the_next_pull_mends_it) {
  step();
  pull();
  step();
  must(in.stage().get());
  EXPECT_EQ(in.version(), 1);
  live.data<uint16_t>()[2047 * 2048] ^= 1;
  EXPECT_TRUE(fails_with(in.commit().get(), errc::mismatch, "'w'"));
  EXPECT_EQ(in.version(), std::nullopt);
  EXPECT_LT(pull(), piece_bytes * 101 / 100);
}

TEST_P(delta_sync, a_staged_buffer_may_have_pieces_of_both_kinds) {
  step();
  pull();
  filled(must(whole.slice(0, 0, 1024)), 7);
  step();
  must(in.stage().get());
  must(in.commit().get());
  EXPECT_EQ(in.last_pull().patched_bytes, piece_bytes);
  EXPECT_TRUE(bytes_of(live) == bytes_of(whole));
}

TEST(deltas, one_memory_at_two_places_has_a_history_for_each) {
  auto half = filled(on_host(dtype::bf16, {64, 64}), 1);
  auto node = start_node("shm");
  weights twice{weight::shard_at("a", half, {128, 64}, {0, 0}),
                weight::shard_at("a", half, {128, 64}, {64, 0})};
  auto out = must(node->make_publisher(twice, zero_copy, {.deltas = true}));
  auto live = on_host(dtype::bf16, {128, 64});
  auto in = must(node->make_subscriber({out.handle()}, {{"a", live}}));
  for (int version = 1; version <= 2; ++version) {
    must(out.retract().get());
    nudge(half, version);
    must(out.publish(version).get());
    must(in.pull().get());
  }
  EXPECT_EQ(in.last_pull().patched_bytes, live.geometry.bytes());
  for (int64_t row : {0, 64})
    EXPECT_EQ(elements_of(must(live.slice(0, row, row + 64))), elements_of(half));
}

/// Two trainers with three rings each, and more replicas than that across a network.
class deltas_for_replicas : public ::testing::Test {
protected:
  void add_replicas(int count, const subscriber_options& options) {
    for (int i = 0; i < count; ++i) {
      std::ranges::reverse(trainers.handles);
      auto& [node, live, in] =
          replicas.emplace_back(start_node("tcp"), on_host(dtype::bf16, shape));
      in = must(node->make_subscriber(trainers.handles, {{"w", live}}, options));
    }
  }

  /// Gives what the trainers sent, in models.
  double sync() {
    trainers.publish(whole, ++version);
    std::vector<future<int64_t>> pulls;
    pulls.reserve(replicas.size());
    for (const auto& one : replicas)
      pulls.push_back(one.in->pull());
    int64_t sent = 0;
    for (size_t i = 0; i < replicas.size(); ++i) {
      must(pulls[i].get());
      EXPECT_TRUE(bytes_of(replicas[i].live) == bytes_of(whole));
      auto report = replicas[i].in->last_pull();
      sent += report.moved.useful_bytes - report.relayed_bytes;
    }
    return static_cast<double>(sent) / static_cast<double>(whole.geometry.bytes());
  }

  struct replica {
    node_ptr node;
    view live;
    std::optional<subscriber> in;
  };

  const dims shape{256, 1024};
  int64_t version = 0;
  view whole = filled(on_host(dtype::bf16, shape), 1);
  cut_trainers trainers{start_node(settings{.transport = "tcp", .staging_budget = 1 << 20}),
                        whole,
                        {{{0, 0}, {128, 1024}}, {{128, 0}, {128, 1024}}},
                        on_host,
                        zero_copy,
                        {.deltas = true}};
  std::vector<replica> replicas;
};

TEST_F(deltas_for_replicas, none_keeps_the_ring_of_one_trainer_while_it_waits_for_another) {
  add_replicas(12, {.relay = false});
  sync();
  for (int step = 0; step < 20; ++step) {
    nudge(whole, step);
    EXPECT_LT(sync(), 0.2);
  }
}

TEST_F(deltas_for_replicas, cost_the_trainers_no_more_than_relaying_does) {
  add_replicas(8, {});
  sync();
  nudge(whole, 1);
  EXPECT_LT(sync(), 0.1);
  filled(must(whole.slice(0, 0, 128)), 2); // One trainer's piece has a delta, and one has none.
  EXPECT_LT(sync(), 1.2);
  std::mt19937 random(version);
  for (int64_t i = 0; i < whole.geometry.elements(); i += 7) // A delta of about a fifth.
    whole.data<uint16_t>()[i] = random();
  EXPECT_LT(sync(), 1.2);
}

} // namespace

} // namespace shardwire::test
