// No cast of weights makes a finite value infinite.

#include "services/sync/cast.hpp"
#include "shardwire/transport/shm/shareable.hpp"
#include "support/overflows.hpp"
#include "transport/fake_verbs/fake_verbs.hpp"

namespace shardwire::test {
namespace {

class overflow : public ::testing::TestWithParam<std::string> {
protected:
  /// From shareable memory over shm the reader casts. Otherwise the owner does.
  static weights pair_of(dtype type, bool shareable = false) {
    auto make = [&] {
      dims shape{300, 1000};
      return holding(
          must(shareable ? allocate_shareable(type, shape) : view::allocate(type, shape)), 1);
    };
    return {{"a", make()}, {"w", make()}};
  }

  static void offer(const publisher& out, const weights& tensors, int64_t version, double value) {
    must(out.retract().get());
    holding(tensors[1].memory, value);
    must(out.publish(version).get());
  }

  static bool is_cast_of(const weights& live, const weights& offered) {
    auto wanted = pair_of(live[1].memory.geometry.type)[1].memory;
    must(convert(offered[1].memory, wanted));
    return bytes_of(live[1].memory) == bytes_of(wanted);
  }

  fake_verbs nics{std::vector<fake_nic>{{"fake0"}}};
  node_ptr host = start_node(settings{.transport = GetParam()});
  node_ptr guest = start_node(settings{.transport = GetParam()});
};

INSTANTIATE_TEST_SUITE_P(all, overflow, ::testing::Values("shm", "tcp", "verbs"));

TEST_P(overflow, fails_a_pull_and_the_next_version_arrives) {
  for (bool shareable : {true, false})
    for (auto [from, to, too_large, largest] : narrowings) {
      auto [offered, live] = std::pair{pair_of(from, shareable), pair_of(to)};
      auto out = must(host->make_publisher(offered, zero_copy));
      auto in = must(guest->make_subscriber({out.handle()}, live));
      offer(out, offered, 1, 1);
      must(in.pull().get());
      EXPECT_EQ(in.last_pull().packed_bytes == 0, shareable && GetParam() == "shm");
      offer(out, offered, 2, -too_large);
      auto refused = in.pull().get();
      ASSERT_TRUE(overflows(refused, "w", -too_large, to));
      EXPECT_FALSE(refused.error().peer.empty());
      EXPECT_FALSE(in.version());
      offer(out, offered, 3, largest);
      EXPECT_EQ(must(in.pull().get()), 3);
      EXPECT_TRUE(is_cast_of(live, offered));
    }
}

TEST_P(overflow, fails_a_stage_and_the_weights_keep_their_version) {
  auto [offered, live] = std::pair{pair_of(dtype::bf16, true), pair_of(dtype::f16)};
  auto out = must(host->make_publisher(offered, zero_copy));
  auto in = must(guest->make_subscriber({out.handle()}, live));
  offer(out, offered, 1, 3);
  must(in.pull().get());
  auto before = bytes_of(live[1].memory);
  offer(out, offered, 2, 65536);
  EXPECT_TRUE(overflows(in.stage().get(), "w", 65536, dtype::f16));
  EXPECT_TRUE(fails_with(in.commit().get(), errc::invalid_argument, "nothing is staged"));
  EXPECT_EQ(in.version(), 1);
  EXPECT_TRUE(bytes_of(live[1].memory) == before);
}

TEST_P(overflow, fails_the_publish_of_a_snapshot_which_is_never_offered) {
  for (auto [from, to, too_large, largest] : narrowings) {
    auto [offered, live] = std::pair{pair_of(from), pair_of(to)};
    auto out = must(host->make_publisher(offered, snapshot, {.type = to}));
    auto in = must(guest->make_subscriber({out.handle()}, live));
    offer(out, offered, 1, 1);
    holding(offered[1].memory, too_large);
    auto refused = out.publish(2).get();
    ASSERT_TRUE(overflows(refused, "w", too_large, to));
    EXPECT_TRUE(fails_with(refused, errc::invalid_argument, "`wide`"));
    EXPECT_EQ(must(in.pull().get()), 1);
    offer(out, offered, 2, largest);
    EXPECT_EQ(must(in.pull().get()), 2);
    EXPECT_TRUE(is_cast_of(live, offered));
  }
}

} // namespace
} // namespace shardwire::test
