// Bytes that a pull does not fetch from the trainer, and `verify`.

#include "services/sync/cast.hpp"
#include "shardwire/tensor/kernels/convert.hpp"
#include "support/overflows.hpp"
#include "support/tensors.hpp"

namespace shardwire::test {
namespace {

using name_list = std::vector<std::string>;

class proofs : public ::testing::TestWithParam<publish_mode> {
protected:
  void step(int64_t version) {
    first.step(version);
    second.step(version);
  }

  /// Publishes again with no change, but for the one that `slip` makes.
  void publish_unchanged(
      int64_t version, const std::function<void()>& slip = [] {}) {
    for (const auto* one : {&first, &second})
      must(one->out.retract().get());
    slip();
    for (const auto* one : {&first, &second})
      must(one->out.publish(version, {"*"}).get());
  }

  const view& live(size_t index) const { return reader.tensors[index].memory; }

  trainer first{start_node("tcp"), GetParam(), {0, 2, 256}};
  trainer second{start_node("tcp"), GetParam(), {1, 2, 256}};
  std::vector<publisher_handle> sources{first.out.handle(), second.out.handle()};
  part whole{.side = 256};
  generator reader{start_node("tcp"), sources, whole};
};

INSTANTIATE_TEST_SUITE_P(all, proofs, ::testing::Values(zero_copy, snapshot));

TEST_P(proofs, verify_moves_no_bytes_and_names_each_tensor_with_a_changed_element) {
  EXPECT_TRUE(fails_with(reader.in.verify().get(), errc::invalid_argument, "pull one first"));
  step(1);
  ASSERT_TRUE(reader.gets(reader.in.pull(), 1));
  auto moved = reader.node->statistics().bytes_by_transport;
  EXPECT_EQ(must(reader.in.verify().get()), 1);
  change_one_element(live(1));
  change_one_element(live(2));
  auto differing = reader.in.verify().get();
  ASSERT_TRUE(fails_with(differing, errc::mismatch, "version 1"));
  EXPECT_EQ(differing.error().tensors, (name_list{"columns", "cast"}));
  EXPECT_EQ(reader.node->statistics().bytes_by_transport, moved);
  EXPECT_EQ(reader.in.version(), std::nullopt);
  EXPECT_TRUE(reader.gets(reader.in.pull(), 1));
}

TEST_P(proofs, pulling_the_held_version_fetches_just_what_has_changed) {
  step(1);
  ASSERT_TRUE(reader.gets(reader.in.pull(), 1));
  for (auto version : {std::optional<int64_t>{}, {1}})
    for (size_t index = 0; index < reader.tensors.size(); ++index) {
      change_one_element(live(index));
      EXPECT_TRUE(reader.gets(reader.in.pull(version), 1));
      EXPECT_EQ(reader.in.last_pull().moved.useful_bytes, live(index).geometry.bytes());
    }
}

TEST_P(proofs, a_pull_that_took_no_lease_takes_one_to_repair) {
  step(1);
  for (auto version : {std::optional<int64_t>{}, {1}}) {
    for (int again = 0; again < 3; ++again)
      ASSERT_TRUE(reader.gets(reader.in.pull(version), 1));
    change_one_element(live(1));
    EXPECT_TRUE(reader.gets(reader.in.pull(version), 1));
    EXPECT_EQ(reader.in.last_pull().attempts, 2);
    EXPECT_EQ(reader.in.last_pull().moved.useful_bytes, live(1).geometry.bytes());
  }
  ASSERT_TRUE(reader.gets(reader.in.pull(), 1));
  ASSERT_TRUE(reader.gets(reader.in.pull(), 1));
  EXPECT_TRUE(eventually([&] { return first.status().leases + second.status().leases == 0; }));
}

TEST_P(proofs, a_held_version_that_has_passed_needs_digests_from_before) {
  generator never_proved{start_node("tcp"), sources, whole, {.relay = false}};
  step(1);
  for (const auto* one : {&reader, &never_proved})
    ASSERT_TRUE(one->gets(one->in.pull(), 1));
  must(reader.in.verify().get());
  step(2);
  step(3);
  EXPECT_TRUE(fails_with(never_proved.in.verify().get(), errc::version_gone, "nothing can prove"));
  EXPECT_TRUE(fails_with(never_proved.in.pull(1).get(), errc::version_gone, "nothing can prove"));
  EXPECT_EQ(must(reader.in.verify().get()), 1);
  EXPECT_TRUE(reader.gets(reader.in.pull(1), 1));
  change_one_element(live(0));
  EXPECT_TRUE(fails_with(reader.in.pull(1).get(), errc::mismatch, "'rows'"));
  EXPECT_EQ(reader.in.version(), std::nullopt);
}

TEST_P(proofs, a_tensor_that_is_called_unchanged_is_fetched_if_either_side_has_changed_it) {
  step(1);
  ASSERT_TRUE(reader.gets(reader.in.pull(), 1));
  change_one_element(live(2));
  publish_unchanged(2);
  EXPECT_TRUE(reader.gets(reader.in.pull(), 2, 1));
  EXPECT_EQ(reader.in.last_pull().moved.useful_bytes, live(2).geometry.bytes());
  publish_unchanged(3);
  publish_unchanged(4, [&] { change_one_element(first.tensors[0].memory); });
  EXPECT_EQ(must(reader.in.pull().get()), 4);
  EXPECT_EQ(reader.in.last_pull().moved.useful_bytes, live(0).geometry.bytes());
  EXPECT_EQ(live(0).data<float>()[128 * 256 / 3], 2);
}

TEST_P(proofs, a_commit_refuses_what_has_changed_since_the_stage_skipped_it) {
  step(1);
  ASSERT_TRUE(reader.gets(reader.in.pull(), 1));
  for (int64_t version : {1, 2}) {
    if (version == 2)
      publish_unchanged(2);
    EXPECT_EQ(must(reader.in.stage().get()), version);
    change_one_element(live(1));
    EXPECT_TRUE(fails_with(reader.in.commit().get(), errc::mismatch, "'columns'"));
    must(reader.in.stage().get());
    EXPECT_TRUE(reader.gets(reader.in.commit(), version, 1));
  }
}

TEST_P(proofs, staging_the_held_version_repairs_it) {
  step(1);
  ASSERT_TRUE(reader.gets(reader.in.pull(), 1));
  change_one_element(live(0));
  must(reader.in.stage().get());
  EXPECT_TRUE(reader.gets(reader.in.commit(), 1));
}

TEST_P(proofs, what_a_relay_has_spoiled_comes_from_the_trainer) {
  step(1);
  ASSERT_TRUE(reader.gets(reader.in.pull(), 1));
  change_one_element(live(1));
  generator replica{start_node("tcp"), sources, whole};
  EXPECT_TRUE(replica.gets(replica.in.pull(), 1));
  auto report = replica.in.last_pull();
  EXPECT_EQ(report.relayed_bytes, bytes_in(replica.tensors));
  // Only the piece with that element, which is one trainer's half.
  EXPECT_EQ(report.moved.wire_bytes - report.relayed_bytes, live(1).geometry.bytes() / 2);
}

TEST_P(proofs, a_hook_that_changes_weights_runs_again_only_after_a_repair) {
  int runs = 0;
  std::optional<generator> own;
  auto hook = [&](int64_t) {
    ++runs;
    change_one_element(own->tensors[0].memory);
    return expected<void>{};
  };
  own.emplace(start_node("tcp"), sources, whole, subscriber_options{.hook = hook});
  step(1);
  for (int i = 0; i < 2; ++i) {
    must(own->in.pull().get());
    must(own->in.verify().get());
  }
  EXPECT_EQ(runs, 1);
  change_one_element(own->tensors[2].memory);
  must(own->in.pull().get());
  EXPECT_EQ(runs, 2);
  EXPECT_EQ(values_in({own->tensors[0]}), (std::set<int64_t>{1, 2}));
  EXPECT_EQ(values_in({own->tensors[2]}), std::set<int64_t>{1});
  change_one_element(own->tensors[0].memory);
  EXPECT_TRUE(fails_with(own->in.verify().get(), errc::mismatch, "'rows'"));
}

TEST(verify, holds_for_any_two_shardings_strides_and_casts) {
  auto random = seeded_random();
  auto [host, guest] = std::pair{start_node(), start_node()};
  for (int round = 0; round < 40; ++round) {
    dims shape{pick(random, 2, 40), pick(random, 1, 5), pick(random, 2, 40)};
    auto whole = filled_to_fit(must(view::allocate(dtype::f32, shape)), round, dtype::bf16);
    size_t cut = pick(random, 0, 1) * 2;
    auto middle = pick(random, 1, shape[cut] - 1);
    dims offset(3);
    auto low = weight::shard_at("w", must(whole.slice(cut, 0, middle)), shape, offset);
    offset[cut] = middle;
    auto high = weight::shard_at("w", must(whole.slice(cut, middle, shape[cut])), shape, offset);
    std::vector<publisher> ranks;
    std::vector<publisher_handle> sources;
    for (const auto& held :
         round % 2 == 0 ? std::vector<weights>{{low}, {high}} : std::vector<weights>{{low, high}}) {
      must(ranks.emplace_back(must(host->make_publisher(held, zero_copy))).publish(1).get());
      sources.push_back(ranks.back().handle());
    }
    dims first{pick(random, 0, shape[0] - 1), 0, pick(random, 0, shape[2] - 1)};
    dims size{shape[0] - first[0], shape[1], shape[2] - first[2]};
    auto room = must(view::allocate(round % 3 == 0 ? dtype::bf16 : dtype::f32, {90, 8, 90}));
    auto live = room.with(random_slice(random, must(room.geometry.transpose(0, 2)), size));
    auto in = must(guest->make_subscriber(sources, {weight::shard_at("w", live, shape, first)}));
    must(in.pull().get());
    ASSERT_TRUE(in.verify().get()) << "round " << round;
    auto element = must(live.block({pick(random, 0, size[0] - 1), 0, size[2] - 1}, {1, 1, 1}));
    *element.data() ^= std::byte{1};
    ASSERT_TRUE(fails_with(in.verify().get(), errc::mismatch)) << "round " << round;
  }
}

} // namespace
} // namespace shardwire::test
