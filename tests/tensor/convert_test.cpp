#include "shardwire/tensor/kernels/convert.hpp"

#include <bit>
#include <cmath>
#include <set>

#include "shardwire/tensor/core/aliasing.hpp"
#include "shardwire/tensor/kernels/cast.hpp"
#include "shardwire/tensor/kernels/rounding.hpp"
#include "support/overflows.hpp"
#include "support/tensors.hpp"

namespace shardwire::test {
namespace {

TEST(rounding, ties_go_to_the_even_neighbour_in_every_binade) {
  for (auto [widen, narrow, infinity] : {std::tuple{&f16_to_f32, &f32_to_f16, 0x7C00},
                                         std::tuple{&bf16_to_f32, &f32_to_bf16, 0x7F80}})
    for (int low = 0; low + 1 < infinity; ++low) {
      double sum = double{std::bit_cast<float>(widen(low))} + std::bit_cast<float>(widen(low + 1));
      auto middle = std::bit_cast<uint32_t>(static_cast<float>(sum / 2));
      ASSERT_EQ(narrow(widen(low)), low);
      ASSERT_EQ(narrow(middle - 1), low);
      ASSERT_EQ(narrow(middle), low + low % 2);
      ASSERT_EQ(narrow(middle + 1), low + 1);
    }
}

TEST(cast, vectors_agree_with_single_elements) {
  std::vector<uint32_t> bits;
  for (uint32_t high = 0; high < 1 << 16; ++high)
    for (uint32_t low : {0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF})
      bits.push_back(high << 16 | low);
  bits.pop_back(); // Leaves a tail that fills no vector.
  std::vector<uint16_t> halves(bits.size());
  for (auto [type, narrow] : {std::pair{dtype::f16, &f32_to_f16}, {dtype::bf16, &f32_to_bf16}}) {
    cast_row(dtype::f32, reinterpret_cast<std::byte*>(bits.data()), type,
             reinterpret_cast<std::byte*>(halves.data()), std::ssize(bits));
    for (size_t i = 0; i < bits.size(); ++i)
      ASSERT_EQ(halves[i], narrow(bits[i])) << std::hex << bits[i];
  }
}

TEST(convert, casts_between_any_strides_whole_or_in_blocks) {
  auto random = seeded_random();
  auto source = filled_to_fit(must(view::allocate(dtype::f32, {40, 6, 40})), 1, dtype::bf16);
  for (int round = 0; round < 100; ++round) {
    dims shape{pick(random, 0, 40), pick(random, 1, 6), pick(random, 1, 40)};
    auto from = source.with(random_slice(random, source.geometry, shape));
    auto room = must(view::allocate(dtype::bf16, {40, 6, 40}));
    auto to =
        room.with(random_slice(random, must(room.geometry.transpose(0, round % 2 * 2)), shape));
    if (round % 4 < 2)
      must(convert(from, to));
    else
      for (const auto& block : cut_into_blocks(from.geometry, to.geometry, 100)) {
        ASSERT_LE(block.to.bytes(), 100);
        must(convert(from.with(block.from), to.with(block.to)));
      }
    std::string wanted;
    for (auto offset : element_offsets(from.geometry)) {
      auto half = f32_to_bf16(source.data<uint32_t>()[offset]);
      wanted.append(reinterpret_cast<const char*>(&half), sizeof half);
    }
    ASSERT_TRUE(elements_of(to) == wanted) << "round " << round;
  }
}

TEST(convert, refuses_the_first_value_that_overflows_wherever_it_is) {
  for (auto [from, to, too_large, largest] : narrowings) {
    auto source = must(view::allocate(from, {35, 35}));
    auto dense = must(view::allocate(to, {35, 35}));
    for (const auto& target : {dense, must(dense.transpose(0, 1))})
      for (int64_t position = 0; position < source.geometry.elements(); position += 3) {
        auto sign = position % 2 == 0 ? 1 : -1;
        ASSERT_TRUE(convert(holding(source, sign * largest, position), target));
        holding(source, sign * too_large, position);
        ASSERT_TRUE(overflows(convert(source, target), "", sign * too_large, to)) << position;
      }
  }
}

TEST(cast, rows_of_any_length_arrive_in_any_two_ranges_with_either_kind_of_store) {
  auto random = seeded_random();
  auto source = filled(must(view::allocate(dtype::f32, {6, 5000})), 1);
  for (int round = 0; round < 400; ++round) {
    auto type = round % 2 == 0 ? dtype::bf16 : dtype::f32;
    auto stores = round % 4 < 2 ? store_kind::streaming : store_kind::cached;
    dims shape{pick(random, 1, 6), round % 5 == 0 ? 5000 : pick(random, 1, 5000)};
    auto room = filled(must(view::allocate(type, {6, 5000})), 2);
    auto wanted = filled(must(view::allocate(type, {6, 5000})), 2);
    auto from = must(source.block({0, pick(random, 0, 5000 - shape[1])}, shape));
    auto to = must(room.block({0, pick(random, 0, 5000 - shape[1])}, shape));
    auto sources = element_offsets(from.geometry);
    auto targets = element_offsets(to.geometry);
    for (size_t i = 0; i < sources.size(); ++i)
      if (auto bits = source.data<uint32_t>()[sources[i]]; type == dtype::f32)
        wanted.data<uint32_t>()[targets[i]] = bits;
      else
        wanted.data<uint16_t>()[targets[i]] = f32_to_bf16(bits);
    auto alike = from.geometry;
    alike.type = type;
    auto pattern = copy_pattern::between(alike, to.geometry);
    auto cut = pick(random, 0, pattern.bytes());
    for (auto range : {byte_range{cut, pattern.bytes()}, byte_range{0, cut}})
      if (type == dtype::f32)
        copy_runs(from.data(), to.data(), pattern, range, stores);
      else
        cast_runs(dtype::f32, from.data(), type, to.data(), pattern, range, stores);
    ASSERT_TRUE(elements_of(room) == elements_of(wanted)) << "round " << round;
  }
}

TEST(aliasing, agrees_with_comparing_every_element) {
  auto random = seeded_random();
  auto room = must(view::allocate(dtype::f32, {8, 3, 8}));
  int overlapping = 0;
  for (int round = 0; round < 2000; ++round) {
    std::vector<view> views;
    std::set<int64_t> taken;
    bool overlaps = false;
    for (int i = 0; i < 3; ++i) {
      auto whole = must(room.geometry.transpose(0, pick(random, 0, 1) * 2));
      views.push_back(room.with(random_slice(
          random, whole, {pick(random, 0, 4), pick(random, 1, 3), pick(random, 1, 4)})));
      for (auto offset : element_offsets(views.back().geometry))
        overlaps = !taken.insert(offset).second || overlaps;
    }
    ASSERT_EQ(find_overlap(views).has_value(), overlaps) << "round " << round;
    overlapping += overlaps ? 1 : 0;
  }
  EXPECT_GT(overlapping, 200);
  EXPECT_LT(overlapping, 1800);
}

} // namespace
} // namespace shardwire::test
