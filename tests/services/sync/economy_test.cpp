// What is not moved, not planned and not allocated.

#include "services/sync/cast.hpp"
#include "shardwire/tensor/kernels/convert.hpp"
#include "shardwire/transport/executor/staging_plan.hpp"
#include "shardwire/transport/shm/shareable.hpp"
#include "support/overflows.hpp"
#include "support/tensors.hpp"
#include "transport/fake_verbs/fake_verbs.hpp"

namespace shardwire::test {
namespace {

TEST(economy, the_second_pull_plans_registers_and_connects_nothing) {
  for (const char* transport : {"shm", "tcp"})
    for (auto mode : {zero_copy, snapshot}) {
      trainer source{start_node(transport), mode};
      generator reader{start_node(transport), {source.out.handle()}, {1, 2}};
      auto costs = [&] {
        auto [theirs, own] = std::pair{source.node->statistics(), reader.node->statistics()};
        return dims{theirs.registrations, theirs.connections, own.registrations, own.connections};
      };
      source.step(1);
      ASSERT_TRUE(reader.gets(reader.in.pull(), 1));
      EXPECT_EQ(reader.in.last_pull().plans, 1);
      auto before = costs();
      for (int64_t version : {2, 3}) {
        source.step(version);
        ASSERT_TRUE(reader.gets(reader.in.pull(), version));
        EXPECT_EQ(reader.in.last_pull().plans, 0);
      }
      EXPECT_EQ(costs(), before) << transport;
    }
}

TEST(economy, unchanged_tensors_are_skipped_only_by_those_who_hold_them) {
  for (auto mode : {zero_copy, snapshot}) {
    trainer source{start_node(), mode};
    generator current{start_node(), {source.out.handle()}};
    generator behind{start_node(), {source.out.handle()}};
    source.step(1);
    ASSERT_TRUE(behind.gets(behind.in.pull(), 1));
    source.step(2);
    ASSERT_TRUE(current.gets(current.in.pull(), 2));
    for (int64_t version : {3, 4, 5}) {
      must(source.out.retract().get());
      fill(source.tensors.back().memory, version);
      must(source.out.publish(version, {"rows", "c[ao][sl]*"}).get());
    }
    must(current.in.stage().get());
    EXPECT_EQ(must(current.in.commit().get()), 5);
    EXPECT_EQ(current.in.last_pull().moved.wire_bytes, 8);
    EXPECT_EQ(current.in.last_pull().skipped_bytes, bytes_in(current.tensors) - 8);
    EXPECT_EQ(must(behind.in.pull().get()), 5);
    EXPECT_EQ(behind.in.last_pull().skipped_bytes, 0);
    for (const auto* one : {&current, &behind})
      EXPECT_EQ(values_in(one->tensors), (std::set<int64_t>{2, 5}));
    must(current.in.invalidate().get());
    must(current.in.pull().get());
    EXPECT_EQ(current.in.last_pull().skipped_bytes, 0);
  }
}

TEST(economy, many_readers_of_a_large_tensor_share_the_staging_budget) {
  settings options{.transport = "tcp", .staging_budget = 256 << 10};
  trainer source{start_node(options), zero_copy, {.side = 1024}};
  source.step(1);
  std::vector<generator> readers;
  std::vector<future<int64_t>> pulls;
  auto node = start_node(options);
  pulls.reserve(8);
  for (int64_t rank = 0; rank < 8; ++rank)
    pulls.push_back(
        readers.emplace_back(node, std::vector{source.out.handle()}, part{rank, 8, 1024})
            .in.pull());
  for (size_t i = 0; i < readers.size(); ++i)
    EXPECT_TRUE(readers[i].gets(pulls[i], 1));
  EXPECT_GT(source.status().staging_bytes, 0);
  EXPECT_LE(source.status().staging_bytes, options.staging_budget);
}

class relays : public ::testing::Test {
protected:
  generator replica(subscriber_options options = {}) const {
    return {start_node("tcp"), {source.out.handle()}, {}, std::move(options)};
  }

  trainer source{start_node("tcp"), snapshot};
};

TEST_F(relays, eight_replicas_cost_the_trainer_one_copy_for_each_version) {
  std::vector<generator> readers;
  readers.reserve(8);
  for (int i = 0; i < 8; ++i)
    readers.push_back(replica());
  for (int64_t version = 1; version <= 20; ++version) {
    source.step(version);
    std::vector<future<int64_t>> pulls;
    pulls.reserve(readers.size());
    for (const auto& one : readers)
      pulls.push_back(one.in.pull());
    int64_t from_the_trainer = 0;
    for (size_t i = 0; i < readers.size(); ++i) {
      ASSERT_TRUE(readers[i].gets(pulls[i], version));
      auto report = readers[i].in.last_pull();
      from_the_trainer += report.moved.wire_bytes - report.relayed_bytes;
    }
    EXPECT_EQ(from_the_trainer, bytes_in(readers.front().tensors));
  }
}

TEST_F(relays, what_a_hook_changed_is_never_served) {
  std::optional<generator> first;
  auto hook = [&](int64_t) {
    fill(first->tensors.front().memory, -1);
    return expected<void>{};
  };
  first = replica({.hook = hook, .hook_changes = {"rows"}});
  source.step(1);
  must(first->in.pull().get());
  auto second = replica();
  EXPECT_TRUE(second.gets(second.in.pull(), 1));
  EXPECT_EQ(second.in.last_pull().relayed_bytes,
            bytes_in(second.tensors) - second.tensors.front().memory.geometry.bytes());
}

TEST_F(relays, a_replica_that_has_moved_on_or_given_up_serves_nothing) {
  auto first = replica();
  source.step(1);
  must(first.in.pull().get());
  source.step(2);
  must(first.in.pull().get());
  auto second = replica();
  EXPECT_TRUE(second.gets(second.in.pull(1), 1));
  must(first.in.invalidate().get());
  fill(first.tensors.front().memory, -1);
  EXPECT_TRUE(second.gets(second.in.pull(2), 2));
  EXPECT_EQ(second.in.last_pull().relayed_bytes, 0);
}

TEST(relay, a_reader_that_was_served_by_one_registers_nothing_later) {
  fake_verbs nics{{{"fake0"}}};
  auto host = start_node("verbs");
  weights offered;
  std::array<weights, 2> live;
  for (const auto* name : {"a", "b"}) {
    offered.push_back({name, must(view::allocate(dtype::f32, {8, 8}))});
    for (auto& one : live)
      one.push_back(
          weight::shard_at(name, must(view::allocate(dtype::f32, {8, 4})), {8, 8}, {0, 0}));
  }
  auto out = must(host->make_publisher(offered, publish_mode::snapshot));
  std::array guests{start_node("verbs"), start_node("verbs")};
  auto first = must(guests[0]->make_subscriber({out.handle()}, live[0]));
  auto second = must(guests[1]->make_subscriber({out.handle()}, live[1]));
  must(out.publish(1).get());
  must(first.pull().get());
  must(second.pull().get());
  ASSERT_GT(second.last_pull().relayed_bytes, 0);
  auto warm = guests[1]->statistics().registrations;
  must(out.publish(2).get());
  must(second.pull().get());
  ASSERT_GT(second.last_pull().packed_bytes, 0);
  EXPECT_EQ(guests[1]->statistics().registrations, warm);
}

TEST(relay, one_ring_serves_all_the_stripes_of_a_reader) {
  const dims shape{8192, 512};
  auto allocate = [](const dims& size) { return must(view::allocate(dtype::f32, size)); };
  std::array nodes{start_node("tcp"), start_node("tcp"), start_node("tcp")};
  auto out = must(nodes[0]->make_publisher(weights{{"w", allocate(shape)}}, snapshot));
  auto relay = must(nodes[1]->make_subscriber({out.handle()}, {{"w", allocate(shape)}}));
  auto columns = must(nodes[2]->make_subscriber(
      {out.handle()}, {weight::shard_at("w", allocate({8192, 256}), shape, {0, 0})}));
  must(out.publish(1).get());
  must(relay.pull().get());
  auto before = nodes[1]->statistics().registered_bytes;
  must(columns.pull().get());
  EXPECT_EQ(columns.last_pull().relayed_bytes, 8192 * 256 * 4);
  EXPECT_EQ(nodes[1]->statistics().registered_bytes - before,
            must(staging_plan::within(settings{}.staging_budget)).ring_bytes());
}

TEST(relay, a_tied_copy_is_never_served_for_tensors_that_are_apart) {
  auto make = [](int64_t value) {
    auto made = must(view::allocate(dtype::f32, {64}));
    fill(made, value);
    return made;
  };
  auto [host, guest] = std::pair{start_node("tcp"), start_node("tcp")};
  auto out = must(host->make_publisher(weights{{"embed", make(1)}, {"head", make(2)}}, zero_copy));
  must(out.publish(1).get());
  auto both = make(0);
  auto tied = must(guest->make_subscriber({out.handle()}, {{"embed", both}, {"head", both}},
                                          {.ignore = {"head"}}));
  must(tied.pull().get());
  weights live{{"embed", make(0)}, {"head", make(0)}};
  auto apart = must(guest->make_subscriber({out.handle()}, live));
  must(apart.pull().get());
  EXPECT_EQ(values_in(live), (std::set<int64_t>{1, 2}));
}

TEST(relay, a_narrower_copy_is_never_served) {
  auto host = start_node("tcp");
  weights exact{{"w", must(view::allocate(dtype::f32, {64}))}};
  fill(exact.front().memory, 1001);
  auto out = must(host->make_publisher(exact, zero_copy));
  must(out.publish(1).get());
  auto [first, second] = std::pair{start_node("tcp"), start_node("tcp")};
  auto narrow = must(
      first->make_subscriber({out.handle()}, {{"w", must(view::allocate(dtype::bf16, {64}))}}));
  must(narrow.pull().get());
  weights live{{"w", must(view::allocate(dtype::f32, {64}))}};
  auto wide = must(second->make_subscriber({out.handle()}, live));
  must(wide.pull().get());
  EXPECT_EQ(values_in(live), std::set<int64_t>{1001});
}

TEST(economy, a_cast_from_mapped_memory_passes_through_no_ring) {
  using enum dtype;
  auto trainer = start_node("shm");
  auto generator = start_node("shm");
  for (auto [from, to] : {std::pair{f32, bf16}, {f32, f16}, {bf16, f32}, {f64, bf16}}) {
    // The odd byte puts the borders of chunks inside elements.
    auto flag = must(allocate_shareable(u8, {1}));
    auto source = filled_to_fit(must(allocate_shareable(from, {2100, 1111})), 1, to);
    auto columns = must(source.block({0, 7}, {2100, 1051}));
    auto wanted = must(view::allocate(to, columns.geometry.shape));
    auto target = must(view::allocate(to, columns.geometry.shape));
    must(convert(columns, wanted));
    auto out =
        must(trainer->make_publisher(weights{{"a", flag}, {"w", source}}, publish_mode::zero_copy));
    must(out.publish(1).get());
    auto in = must(generator->make_subscriber(
        {out.handle()}, {{"a", must(view::allocate(u8, {1}))},
                         weight::shard_at("w", target, {2100, 1111}, {0, 7})}));
    must(in.pull().get());
    EXPECT_TRUE(bytes_of(target) == bytes_of(wanted)) << to_string(from) << " " << to_string(to);
    EXPECT_EQ(in.last_pull().packed_bytes, 0);
  }
}

} // namespace
} // namespace shardwire::test
