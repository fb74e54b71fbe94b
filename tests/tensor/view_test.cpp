#include <algorithm>
#include <cstring>

#include "shardwire/tensor/kernels/copy.hpp"
#include "support/tensors.hpp"

namespace shardwire::test {
namespace {

TEST(dtype, every_name_parses_back) {
  for (const auto& traits : all_dtypes()) {
    EXPECT_EQ(&traits_of(traits.type), &traits);
    EXPECT_EQ(must(parse_dtype(traits.name)), traits.type);
  }
  EXPECT_EQ(must(parse_dtype("bf16")), dtype::bf16);
  EXPECT_EQ(must(parse_dtype("Float8_E4M3FN")), dtype::f8_e4m3);
  EXPECT_TRUE(fails_with(parse_dtype("half-ish"), errc::invalid_argument, "BF16"));
  EXPECT_TRUE(fails_with(parse_dtype(""), errc::invalid_argument));
}

TEST(geometry, slices_select_the_named_indices) {
  auto whole = geometry::dense(dtype::u8, {3, 4});
  EXPECT_EQ(element_offsets(must(whole.slice(1, 1, 4, 2))), (dims{1, 3, 5, 7, 9, 11}));
  EXPECT_EQ(element_offsets(must(whole.slice(0, 2, -1, -2))), (dims{8, 9, 10, 11, 0, 1, 2, 3}));
  EXPECT_EQ(element_offsets(must(whole.block({1, 2}, {2, 2}))), (dims{6, 7, 10, 11}));
  EXPECT_EQ(must(whole.slice(0, 3, 3)).elements(), 0);
  EXPECT_EQ(must(whole.slice(0, 0, 3, INT64_MAX)).shape, (dims{1, 4}));
}

TEST(geometry, bad_slices_are_refused) {
  auto whole = geometry::dense(dtype::u8, {3, 4});
  EXPECT_TRUE(fails_with(whole.slice(2, 0, 1), errc::invalid_argument, "no dimension 2"));
  EXPECT_TRUE(fails_with(whole.slice(0, 0, 4), errc::invalid_argument, "does not fit"));
  EXPECT_TRUE(fails_with(whole.slice(0, 0, 1, 0), errc::invalid_argument));
  EXPECT_TRUE(fails_with(whole.block({INT64_MAX, 0}, {2, 1}), errc::invalid_argument));
  EXPECT_TRUE(fails_with(whole.transpose(0, 2), errc::invalid_argument));
}

TEST(geometry, the_hull_covers_negative_strides_and_refuses_overflow) {
  EXPECT_EQ(must(geometry{dtype::f32, {2, 3}, {-3, 1}}.hull()), (byte_range{-12, 12}));
  EXPECT_EQ(must(geometry::dense(dtype::f32, {}).hull()), (byte_range{0, 4}));
  EXPECT_EQ(must(geometry::dense(dtype::f32, {4, 0}).hull()).size(), 0);
  EXPECT_TRUE(
      fails_with(geometry{dtype::f32, {3}, {INT64_MAX / 4}}.hull(), errc::invalid_argument));
  EXPECT_TRUE(fails_with(geometry::dense(dtype::u8, {1LL << 40, 1LL << 40}).hull(),
                         errc::invalid_argument, "too large"));
}

TEST(copy_pattern, adjacent_runs_are_merged) {
  auto dense = geometry::dense(dtype::bf16, {4, 5, 6});
  EXPECT_EQ(copy_pattern::between(dense, dense), (copy_pattern{240}));
  auto turned = must(dense.transpose(0, 2));
  EXPECT_EQ(copy_pattern::between(turned, turned), (copy_pattern{240}));
  auto columns = must(dense.slice(2, 0, 3));
  EXPECT_EQ(copy_pattern::between(columns, geometry::dense(dtype::bf16, {4, 5, 3})),
            (copy_pattern{6, {{20, 12, 6}}}));
}

TEST(copy, refuses_mismatched_and_self_overlapping_targets) {
  auto source = must(view::allocate(dtype::f32, {2, 2}));
  EXPECT_TRUE(fails_with(copy(source, must(view::allocate(dtype::i32, {2, 2}))),
                         errc::invalid_argument, "I32"));
  auto repeated = must(view::allocate(dtype::f32, {2})).with({dtype::f32, {2, 2}, {0, 1}});
  EXPECT_TRUE(fails_with(copy(source, repeated), errc::invalid_argument, "overlaps itself"));
  EXPECT_TRUE(copy(repeated, source));
}

TEST(copy, any_split_of_any_strides_matches_a_per_element_copy) {
  auto random = seeded_random();
  for (int round = 0; round < 600; ++round) {
    auto type = all_dtypes()[pick(random, 0, std::ssize(all_dtypes()) - 1)].type;
    dims shape(pick(random, 0, 3));
    for (auto& size : shape)
      size = pick(random, 0, 5);
    if (!shape.empty() && round % 2 == 0)
      shape.back() = pick(random, 200, 700);
    auto padded = [&](uint64_t seed) {
      auto room = shape;
      for (auto& size : room)
        size = size * pick(random, 1, 2) + pick(random, 0, 2);
      return filled(must(view::allocate(type, room)), seed);
    };
    auto source_memory = padded(1);
    auto target_memory = padded(2);
    auto source = source_memory.with(random_slice(random, source_memory.geometry, shape));
    auto target = target_memory.with(random_slice(random, target_memory.geometry, shape));

    auto wanted = bytes_of(target_memory);
    auto values = elements_of(source);
    const auto* value = values.data();
    for (auto offset : element_offsets(target.geometry)) {
      std::memcpy(&wanted[offset * size_of(type)], value, size_of(type));
      value += size_of(type);
    }

    auto pattern = copy_pattern::between(source.geometry, target.geometry);
    auto cut = pick(random, 0, pattern.bytes());
    copy_runs(source.data(), target.data(), pattern, {cut, pattern.bytes()}, store_kind::streaming);
    copy_runs(source.data(), target.data(), pattern, {0, cut}, store_kind::cached);
    ASSERT_TRUE(bytes_of(target_memory) == wanted) << "round " << round;
  }
}

TEST(copy_each, writes_exactly_the_bytes_of_each_copy_at_any_alignment) {
  std::vector<uint8_t> source(1 << 17);
  auto random = seeded_random();
  std::ranges::generate(source, [&] { return random() | 1; });
  for (auto stores : {store_kind::cached, store_kind::streaming}) {
    std::vector<uint8_t> target(1 << 20);
    auto wanted = target;
    std::vector<plain_copy> all;
    for (int64_t place = 0; int64_t length : {0, 1, 63, 300, 4095, 4096, 4097, 4200, 9000, 70001}) {
      for (int i = 0; i < 9; ++i, place += length + static_cast<int64_t>(random() % 70)) {
        const auto* first = &source[random() % 50000];
        std::copy_n(first, length, &wanted[place]);
        all.push_back({reinterpret_cast<const std::byte*>(first),
                       reinterpret_cast<std::byte*>(&target[place]), length});
      }
    }
    copy_each(all, stores);
    EXPECT_TRUE(target == wanted);
  }
}

} // namespace
} // namespace shardwire::test
