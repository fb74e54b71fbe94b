#include "services/sync/cast.hpp"
#include "shardwire/tensor/kernels/convert.hpp"
#include "support/overflows.hpp"
#include "support/tensors.hpp"

namespace shardwire::test {
namespace {

view make(const dims& shape, uint64_t seed = 999, dtype type = dtype::f32) {
  return filled(must(view::allocate(type, shape)), seed);
}

class mapping : public ::testing::TestWithParam<const char*> {
protected:
  void offer(const weights& tensors, const publisher_options& options = {}) {
    auto mode = options.type ? publish_mode::snapshot : publish_mode::zero_copy;
    must(publishers.emplace_back(must(host->make_publisher(tensors, mode, options)))
             .publish(1)
             .get());
  }

  expected<pull_report> pull(const weights& live, const subscriber_options& options = {}) {
    std::vector<publisher_handle> sources;
    sources.reserve(publishers.size());
    for (const auto& one : publishers)
      sources.push_back(one.handle());
    return guest->make_subscriber(sources, live, options).and_then([](const subscriber& in) {
      return in.pull().get().map([&](int64_t) { return in.last_pull(); });
    });
  }

  /// Whether it is a plan error with these words, before a byte has moved.
  ::testing::AssertionResult is_refused(const weights& live, const std::string& words) {
    auto result = fails_with(pull(live), errc::plan, words);
    EXPECT_EQ(guest->statistics().bytes_by_transport[GetParam()], 0);
    return result;
  }

  settings small{.transport = GetParam(), .staging_budget = 64 << 10};
  node_ptr host = start_node(small);
  node_ptr guest = start_node(small);
  std::vector<publisher> publishers;
};

INSTANTIATE_TEST_SUITE_P(all, mapping, ::testing::Values("shm", "tcp"));

TEST_P(mapping, random_views_get_their_boxes_and_nothing_else_changes) {
  auto random = seeded_random();
  for (int round = 0; round < 60; ++round) {
    dims shape{pick(random, 2, 60), pick(random, 1, 5), pick(random, 2, 60)};
    auto whole = filled_to_fit(make(shape), round, dtype::bf16);
    publishers.clear();
    size_t cut = pick(random, 0, 1) * 2;
    auto middle = pick(random, 0, shape[cut]);
    for (auto [begin, end] : {std::pair{int64_t{0}, middle}, {middle, shape[cut]}}) {
      dims offset(3);
      offset[cut] = begin;
      offer({weight::shard_at("w", must(whole.slice(cut, begin, end)), shape, offset)});
    }
    dims first{pick(random, 0, shape[0] - 1), 0, pick(random, 0, shape[2] - 1)};
    dims size{shape[0] - first[0], shape[1], shape[2] - first[2]};
    auto type = round % 3 == 0 ? dtype::bf16 : dtype::f32;
    auto [room, wanted] = std::pair{make({90, 8, 90}, 1, type), make({90, 8, 90}, 1, type)};
    auto place = random_slice(
        random, round % 2 == 0 ? room.geometry : must(room.geometry.transpose(0, 2)), size);
    must(convert(must(whole.block(first, size)), wanted.with(place)));
    auto report = must(pull({weight::shard_at("w", room.with(place), shape, first)}));
    ASSERT_TRUE(bytes_of(room) == bytes_of(wanted)) << "round " << round;
    EXPECT_EQ(report.moved.useful_bytes, place.bytes());
  }
}

TEST_P(mapping, tied_weights_move_once_under_either_name) {
  auto table = make({16, 8}, 1);
  offer({{"embed", table}, {"head", table}});
  for (const auto& names : {std::vector{"embed", "head"}, {"head"}, {"output", "embed"}}) {
    auto own = make({16, 8});
    weights live;
    for (const char* name : names)
      live.push_back({name, own});
    EXPECT_EQ(must(pull(live)).moved.wire_bytes, table.geometry.bytes());
    EXPECT_EQ(bytes_of(own), bytes_of(table));
  }
}

TEST_P(mapping, a_narrowed_snapshot_spares_integers) {
  auto [matrix, steps] =
      std::pair{filled_to_fit(make({33, 7}), 1, dtype::bf16), make({3}, 2, dtype::i64)};
  offer({{"w", matrix}, {"steps", steps}}, {.type = dtype::bf16});
  weights live{{"w", make({33, 7}, 3, dtype::bf16)}, {"steps", make({3}, 4, dtype::i64)}};
  EXPECT_EQ(must(pull(live)).packed_bytes, 0);
  auto wanted = make({33, 7}, 5, dtype::bf16);
  must(convert(matrix, wanted));
  EXPECT_EQ(bytes_of(live[0].memory), bytes_of(wanted));
  EXPECT_EQ(bytes_of(live[1].memory), bytes_of(steps));
}

TEST_P(mapping, names_that_do_not_match_are_refused_with_the_nearest) {
  offer({{"q_proj.weight", make({4})}, {"rotary.cache", make({4})}});
  weight q{"q_proj.weight", make({4})};
  EXPECT_TRUE(is_refused({{"q_prog.weight", make({4})}}, "nearest names are [q_proj.weight"));
  EXPECT_TRUE(is_refused({q}, "'rotary.cache': a source offers it"));
  EXPECT_TRUE(is_refused({}, "no destination reads it"));
  EXPECT_TRUE(is_refused({q, {"rotary.cache", q.memory}}, "hold them as separate tensors"));
  EXPECT_TRUE(pull({q}, {.ignore = {"rotary.*"}}));
}

TEST_P(mapping, holes_disagreements_and_bad_casts_are_refused) {
  weights live{{"w", make({4, 4})}};
  auto top = weight::shard_at("w", make({2, 4}), {4, 4}, {0, 0});
  auto bottom = [](const view& memory, dims shape) {
    return weight::shard_at("w", memory, std::move(shape), {2, 0});
  };
  auto partial = bottom(make({2, 4}), {4, 4});
  partial.partial = true;
  for (const auto& [other, words] : std::vector<std::pair<weight, std::string>>{
           {bottom(make({1, 4}), {4, 4}), "no source holds [3:4, 0:4]"},
           {bottom(make({2, 4}), {5, 4}), "make them agree"},
           {bottom(make({2, 4}, 1, dtype::f16), {4, 4}), "make them agree"},
           {partial, "reduce it first"}}) {
    publishers.clear();
    offer({top});
    offer({other});
    EXPECT_TRUE(is_refused(live, words));
  }
  publishers.clear();
  offer(live);
  EXPECT_TRUE(is_refused({{"w", make({4, 4}, 1, dtype::i32)}}, "only floating tensors"));
  EXPECT_TRUE(is_refused({{"w", make({4, 4}, 1, dtype::f8_e4m3)}}, "needs scales"));
  offer(live);
  EXPECT_TRUE(is_refused({{"w", make({4, 4})}}, "list it as replicated"));
}

TEST_P(mapping, destinations_may_interleave_but_not_overlap) {
  offer({{"a", make({4, 2}, 1)}, {"b", make({4, 2}, 2)}});
  auto fused = make({4, 4});
  weight a{"a", must(fused.slice(1, 0, 2))};
  EXPECT_TRUE(is_refused({a, {"b", must(fused.slice(1, 1, 3))}}, "overlaps"));
  EXPECT_TRUE(pull({a, {"b", must(fused.slice(1, 2, 4))}}));
  EXPECT_EQ(elements_of(a.memory), bytes_of(make({4, 2}, 1)));
}

} // namespace
} // namespace shardwire::test
