#include <numeric>
#include <set>

#include <hwy/targets.h>

#include "shardwire/tensor/core/box.hpp"
#include "support/digests.hpp"

namespace shardwire::test {
namespace {

constexpr std::array one_of_each_size{dtype::u8, dtype::bf16, dtype::f6_e2m3_x4, dtype::f32,
                                      dtype::i64};

view random_tensor(dtype type, const dims& shape, uint64_t seed = 1) {
  return filled(must(view::allocate(type, shape)), seed);
}

digest_part whole_part(const view& tensor, int64_t samples = 0) {
  const auto& shape = tensor.geometry.shape;
  auto part = digest_part::of(tensor, shape, dims(shape.size()));
  part.samples = samples;
  return part;
}

/// The same values in other strides, and perhaps another dtype.
view laid_out_anew(std::mt19937_64& random, const view& tensor, dtype type) {
  const auto& shape = tensor.geometry.shape;
  auto other = random_tensor(type, {room_for(shape)}).with(random_geometry(random, type, shape));
  convert_unchecked(tensor, other);
  return other;
}

TEST(digests, equal_the_sum_of_their_terms_on_every_instruction_set) {
  auto random = seeded_random();
  auto pool = random_tensor(dtype::u8, {2 << 20});
  std::vector<digest_part> parts;
  std::vector<digest> wanted;
  wanted.reserve(1500);
  for (int round = 0; round < 1500; ++round)
    wanted.push_back(plain_digest(parts.emplace_back(random_part(random, pool)), 7));
  for (auto target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    std::vector<digest> sums(parts.size());
    add_digests(parts, 7, sums);
    EXPECT_EQ(sums, wanted) << hwy::TargetName(target);
  }
  hwy::SetSupportedTargetsForTest(0);
  for (size_t i = 0; i < parts.size(); ++i) {
    ASSERT_EQ(digest_of(parts[i], 7), wanted[i]) << "part " << i;
    auto slices = int64_t{1} << i % 7;
    digest sum = 0;
    for (int64_t slice = 0; slice < slices; ++slice)
      sum += digest_of_slice(parts[i], 7, slice, slices);
    ASSERT_EQ(sum, wanted[i]) << "part " << i << " in " << slices << " slices";
  }
}

TEST(digests, of_any_cover_add_up_to_that_of_the_cast_tensor) {
  auto random = seeded_random();
  for (int round = 0; round < 300; ++round) {
    auto [from, to] = random_cast(random);
    auto shape = random_shape(random);
    auto tensor = random_tensor(from, shape, round);
    std::vector cover{box::whole(shape)};
    for (auto cuts = shape.empty() ? 0 : pick(random, 0, 8); cuts > 0; --cuts) {
      auto& lower = cover[pick(random, 0, std::ssize(cover) - 1)];
      auto upper = lower;
      auto dimension = pick(random, 0, std::ssize(shape) - 1);
      lower.shape[dimension] = pick(random, 0, lower.shape[dimension]);
      upper.offset[dimension] += lower.shape[dimension];
      upper.shape[dimension] -= lower.shape[dimension];
      cover.push_back(upper);
    }
    digest sum = 0;
    for (const auto& [offset, size] : cover) {
      auto shard = laid_out_anew(random, must(tensor.block(offset, size)), from);
      auto part = digest_part::of(shard, shape, offset);
      part.type = to;
      sum += digest_of(part, round);
    }
    auto cast = must(view::allocate(to, shape));
    convert_unchecked(tensor, cast);
    ASSERT_EQ(sum, digest_of(whole_part(cast))) << "round " << round;
  }
}

TEST(digests, have_another_term_for_every_value_of_an_element) {
  auto random = seeded_random();
  for (int64_t size : {1, 2, 3, 4, 8})
    for (int round = 0; round < 8; ++round) {
      auto position = pick(random, 0, int64_t{1} << 40) * 8 + round;
      // Every value of some 16 bits, the highest and the lowest among them.
      auto shift = size <= 2 ? 0 : (8 * size - 16) * round / 7;
      std::vector<digest> terms(size == 1 ? 1 << 8 : 1 << 16);
      for (uint64_t bits = 0; bits < terms.size(); ++bits)
        terms[bits] = digest_term(size, position, bits << shift);
      std::sort(terms.begin(), terms.end());
      ASSERT_EQ(std::adjacent_find(terms.begin(), terms.end()), terms.end()) << size << " bytes";
    }
}

TEST(digests, give_every_word_an_odd_key_of_its_own) {
  std::set<uint64_t> keys;
  for (uint64_t place = 0; place < 64 * digest_block_bytes; place += 4) {
    auto key = block_key(place) * word_key(place);
    ASSERT_TRUE(key % 2 == 1 && keys.insert(key).second && keys.insert(-key).second) << place;
  }
}

/// A matrix whose rows are whole blocks of keys, where structured keys would cancel most easily.
class digest_slips : public ::testing::TestWithParam<dtype> {
protected:
  static constexpr int64_t rows = 8;
  static constexpr int64_t columns = 4096;

  std::byte* at(int64_t index) const { return tensor.data() + index * size; }

  void add(int64_t index, uint64_t amount) const {
    uint64_t bits = 0;
    std::memcpy(&bits, at(index), size);
    bits += amount;
    std::memcpy(at(index), &bits, size);
  }

  /// Makes a slip and undoes it. No two contents may have had one digest.
  void expect_caught(const char* name, const std::function<void()>& slip) {
    slip();
    auto content = std::hash<std::string>{}(bytes_of(tensor));
    auto entry = contents.emplace(digest_of(whole_part(tensor)), content).first;
    EXPECT_EQ(entry->second, content) << name;
    std::memcpy(tensor.data(), original.data(), original.size());
  }

  const int64_t size = size_of(GetParam());
  const view tensor = random_tensor(GetParam(), {rows, columns});
  std::string original;
  std::map<digest, size_t> contents;
};

TEST_P(digest_slips, are_caught) {
  auto random = seeded_random();
  const auto sign = uint64_t{1} << (8 * size - 1);
  for (bool is_constant : {false, true}) {
    if (is_constant)
      std::memset(tensor.data(), 1, tensor.geometry.bytes());
    original = bytes_of(tensor);
    expect_caught("nothing", [] {});
    for (uint64_t amount : {uint64_t{1}, sign})
      expect_caught("a constant added everywhere", [&] {
        for (int64_t i = 0; i < rows * columns; ++i)
          add(i, amount);
      });
    expect_caught("a transpose", [&] {
      auto turned = elements_of(must(tensor.transpose(0, 1)));
      std::memcpy(tensor.data(), turned.data(), turned.size());
    });
    for (int round = 0; round < 64; ++round) {
      auto first = pick(random, 0, columns - 1);
      auto gap = (int64_t{1} << round % 14) + (round % 3 == 0 ? pick(random, 0, 99) : 0);
      auto second = first + gap;
      auto row = pick(random, 1, rows - 1) * columns;
      expect_caught("one bit", [&] { add(second, uint64_t{1} << round % (8 * size)); });
      expect_caught("a swap", [&] { std::swap_ranges(at(first), at(first + 1), at(second)); });
      expect_caught("swapped rows", [&] { std::swap_ranges(at(0), at(columns), at(row)); });
      expect_caught("shifted rows", [&] { std::rotate(at(0), at(row), at(rows * columns)); });
      expect_caught("a shifted row",
                    [&] { std::rotate(at(row), at(row + first), at(row + columns)); });
      expect_caught("zeros", [&] { std::fill(at(first), at(second), std::byte{}); });
      for (uint64_t amount : {uint64_t{1}, sign}) {
        auto opposite = [&](int64_t start, uint64_t change) {
          add(start, change);
          add(start + gap, -change);
        };
        expect_caught("opposite changes", [&] { opposite(first, amount); });
        expect_caught("two pairs of them", [&] {
          opposite(first, amount);
          opposite(first + 2 * columns, -amount);
        });
      }
    }
  }
  EXPECT_GT(contents.size(), 800U);
}

TEST_P(digest_slips, of_position_are_caught_beyond_32_bits) {
  std::set<digest> seen{digest_of(whole_part(tensor))};
  for (int bit = 0; bit < 60; ++bit) {
    auto moved = whole_part(tensor);
    moved.first = int64_t{1} << bit;
    EXPECT_TRUE(seen.insert(digest_of(moved)).second) << "bit " << bit;
  }
}

INSTANTIATE_TEST_SUITE_P(sizes, digest_slips, ::testing::ValuesIn(one_of_each_size),
                         [](const auto& one) { return std::string{to_string(one.param)}; });

TEST(digests, count_zeros_too) {
  for (auto type : one_of_each_size)
    EXPECT_NE(digest_of(whole_part(must(view::allocate(type, {8})))),
              digest_of(whole_part(must(view::allocate(type, {16})))));
}

/// The elements in which a change shows, for a dense part.
std::vector<int64_t> sampled_elements(const digest_part& part, uint64_t seed) {
  auto before = digest_of(part, seed);
  std::vector<int64_t> seen;
  for (int64_t i = 0; i < part.memory.geometry.elements(); ++i) {
    auto& byte = part.memory.data()[i * size_of(part.type)];
    byte = ~byte;
    if (digest_of(part, seed) != before)
      seen.push_back(i);
    byte = ~byte;
  }
  return seen;
}

TEST(digests, sample_one_run_in_each_stretch_and_both_ends) {
  for (auto type : one_of_each_size) {
    auto run = 64 / size_of(type);
    auto stretch = 5 * run;
    auto part = whole_part(random_tensor(type, {5, 7, run}), 7);
    std::set<int64_t> ever;
    for (uint64_t seed = 0; seed < 40; ++seed) {
      auto seen = sampled_elements(part, seed);
      ASSERT_EQ(std::ssize(seen), 7 * run);
      for (int64_t i = 0; i < 7; ++i) {
        EXPECT_EQ(seen[i * run] / stretch, i);
        EXPECT_EQ(seen[i * run + run - 1], seen[i * run] + run - 1);
      }
      EXPECT_EQ(seen.front(), 0);
      EXPECT_EQ(seen.back(), 7 * stretch - 1);
      ever.insert(seen.begin(), seen.end());
    }
    EXPECT_EQ(std::ssize(ever), 5 * stretch + 2 * run);
    auto uneven = sampled_elements(whole_part(random_tensor(type, {1001}), 2), 0);
    EXPECT_TRUE(uneven.front() == 0 && uneven.back() == 1000 && std::ssize(uneven) <= 2 * run);
  }
}

TEST(digests, sample_the_same_elements_in_any_strides_and_source_dtype) {
  auto random = seeded_random();
  for (int round = 0; round < 200; ++round) {
    auto [from, to] = random_cast(random);
    auto tensor = random_tensor(from, random_shape(random), round);
    auto samples = pick(random, 1, 20);
    auto cast_meanwhile = whole_part(laid_out_anew(random, tensor, from), samples);
    cast_meanwhile.type = to;
    auto cast_before = whole_part(laid_out_anew(random, tensor, to), samples);
    ASSERT_EQ(digest_of(cast_meanwhile, round), digest_of(cast_before, round)) << "round " << round;
  }
}

TEST(digests, are_full_once_the_samples_would_cover_the_part) {
  auto tensor = random_tensor(dtype::bf16, {10, 33});
  auto full = digest_of(whole_part(tensor));
  EXPECT_NE(digest_of(whole_part(tensor, 10), 3), full);
  for (int64_t samples : {int64_t{0}, int64_t{11}, std::numeric_limits<int64_t>::max()})
    EXPECT_EQ(digest_of(whole_part(tensor, samples), 3), full);
}

} // namespace
} // namespace shardwire::test
