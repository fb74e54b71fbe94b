// Writes through views of shards that have moved.

#include "services/tables/crew.hpp"
#include "shardwire/base/fail.hpp"

namespace shardwire::test {
namespace {

class old_shards : public ::testing::Test {
protected:
  void move_a(int64_t rank) {
    for (const auto& one : all.reshard({{"a", sharding::table_wise(rank)}}))
      must(one);
  }

  crew all{{{"a", 640, 16, dtype::f32, {{"m"}}}, {"b", 64, 16}},
           {{"a", sharding::table_wise(0)}, {"b", sharding::table_wise(0)}},
           {{}, {}}};
  std::vector<table_shard> kept = must(all.ranks[0].shards());
};

TEST_F(old_shards, may_be_kept_and_read) {
  move_a(1);
  kept[1].weights.data<float>()[0] += 1; // This one has stayed.
  must(all.ranks[0].shards());
  kept[1].weights.data<float>()[0] -= 1;
  move_a(0);
  EXPECT_TRUE(all.is_whole());
  must(all.ranks[0].close().get());
}

TEST_F(old_shards, each_write_is_reported_once) {
  move_a(1);
  kept[0].weights.data<float>()[5001] += 1;
  auto refused = all.ranks[0].shards();
  ASSERT_TRUE(fails_with(refused, errc::mismatch, "update is lost"));
  EXPECT_EQ(refused.error().tensors, std::vector<std::string>{"a"});
  EXPECT_TRUE(all.is_whole());
  kept[0].states.at("m").data<float>()[77] += 1;
  for (const auto& one : all.reshard({{"a", sharding::table_wise(0)}}))
    EXPECT_TRUE(fails_with(one, errc::mismatch, "rank 0"));
  move_a(0);
  kept[0].weights.data<float>()[0] += 1;
  EXPECT_TRUE(fails_with(all.ranks[0].close().get(), errc::mismatch));
}

TEST_F(old_shards, a_write_is_reported_after_its_view_has_gone) {
  move_a(1);
  kept[0].weights.data<float>()[5001] += 1;
  kept.clear();
  EXPECT_EQ(all.ranks[0].status().device_bytes, 64 * 16 * 4);
  EXPECT_TRUE(fails_with(all.ranks[0].shards(), errc::mismatch));
}

TEST(old_shards_of_a_failed_reshard, may_be_written) {
  table_options failing;
  failing.drain = [](const auto&) -> expected<void> { return fail(errc::io, "no"); };
  crew all{{{"a", 64, 16}}, {{"a", sharding::table_wise(0)}}, {{}, failing}};
  auto kept = must(all.ranks[0].shards());
  EXPECT_TRUE(fails_with(all.reshard({{"a", sharding::table_wise(1)}})[0], errc::io));
  kept[0].weights.data<float>()[0] += 1;
  must(all.ranks[0].shards());
}

} // namespace
} // namespace shardwire::test
