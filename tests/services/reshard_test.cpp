#include "actors/node.hpp"
#include "support/tensors.hpp"

namespace shardwire::test {

namespace {

using namespace std::chrono_literals;

/// Two buffer actors in runtimes of their own, each with half the rows of "w".
struct reshard : ::testing::Test {
  reshard() {
    for (int64_t i = 0; i < 8 * int64_t{6}; ++i)
      whole.data<float>()[i] = static_cast<float>(i);
    for (int64_t rank = 0; rank < 2; ++rank) {
      auto rows =
          weight::shard_at("w", must(whole.block({4 * rank, 0}, {4, 6})), {8, 6}, {4 * rank, 0});
      auto& owner = *owners[rank].wire;
      auto actor = must(owner.spawn_buffer_actor());
      must(ask<void>(actor, caf::put_atom_v,
                     held_tensors{{"w", rows.memory, rows.global_shape, rows.part}})
               .get());
      must(owner.name_actor("buffers", actor));
      sources.push_back(must(reader.wire->find_actor(owner.address(), "buffers").get()));
    }
  }

  static weights columns(const view& memory) {
    return {weight::shard_at("w", memory, {8, 6}, {0, 2})};
  }

  view whole = must(view::allocate(dtype::f32, {8, 6}));
  std::array<node, 2> owners;
  node reader;
  std::vector<caf::actor> sources;
};

TEST_F(reshard, rows_become_columns_and_only_those_move) {
  auto target = filled(must(view::allocate(dtype::f32, {8, 3})), 1);
  auto report = must(reader.wire->reshard(sources, columns(target)).get(20s));
  EXPECT_EQ(elements_of(target), elements_of(must(whole.block({0, 2}, {8, 3}))));
  EXPECT_EQ(report.useful_bytes, target.geometry.bytes());
}

TEST_F(reshard, casts_on_the_way) {
  auto target = filled(must(view::allocate(dtype::f64, {8, 3})), 1);
  must(reader.wire->reshard(sources, columns(target)).get(20s));
  for (int i = 0; i < 8 * 3; ++i) {
    int wanted = i / 3 * 6 + 2 + i % 3;
    EXPECT_EQ(target.data<double>()[i], wanted);
  }
}

TEST_F(reshard, writes_nothing_unless_the_sources_cover_everything) {
  auto target = filled(must(view::allocate(dtype::f32, {8, 3})), 1);
  auto before = elements_of(target);
  EXPECT_TRUE(
      fails_with(reader.wire->reshard({sources[0]}, columns(target)).get(20s), errc::plan, "'w'"));
  EXPECT_TRUE(fails_with(reader.wire->reshard({}, columns(target)).get(), errc::invalid_argument));
  owners[1].wire.reset();
  EXPECT_TRUE(fails_with(reader.wire->reshard(sources, columns(target)).get(20s), errc::peer_lost,
                         "buffer actor 1"));
  EXPECT_EQ(elements_of(target), before);
}

TEST_F(reshard, an_actor_that_never_answers_costs_the_timeout) {
  auto target = must(view::allocate(dtype::f32, {8, 3}));
  EXPECT_TRUE(
      fails_with(reader.wire->reshard({reader.served}, columns(target), {.timeout = 50ms}).get(),
                 errc::deadline));
}

} // namespace

} // namespace shardwire::test
