#include "shardwire/transport/shm/huge_pages.hpp"

#include <fstream>
#include <numeric>
#include <ranges>

#include "shardwire/transport/device/block_pool.hpp"
#include "shardwire/transport/memory/huge_page_upgrade.hpp"
#include "shardwire/transport/shm/shareable.hpp"
#include "support/expect.hpp"

namespace shardwire::test {
namespace {

constexpr int64_t one_huge_page = huge_page;

view bytes_at(int64_t address, int64_t size) {
  return view::dense(reinterpret_cast<void*>(address), dtype::u8, {size}, {});
}

TEST(huge_pages, are_wanted_only_where_tensors_fill_them) {
  auto count = [](const std::vector<view>& tensors) {
    int64_t bytes = 0;
    for (auto one : huge_pages_under(tensors))
      bytes += one.size();
    return bytes / one_huge_page;
  };
  EXPECT_EQ(count({bytes_at(one_huge_page + 1, 3 * one_huge_page)}), 2);
  for (auto [stride, pages] : {std::pair{4500, 2}, {9000, 0}}) {
    std::vector<view> neighbours;
    for (int64_t place = 3 * one_huge_page; place > one_huge_page - stride; place -= stride)
      neighbours.push_back(bytes_at(place, 4096));
    EXPECT_EQ(count(neighbours), pages);
  }
  EXPECT_EQ(count({must(bytes_at(one_huge_page, 8 * one_huge_page).slice(0, 0, 1 << 24, 9000))}),
            0);
  EXPECT_EQ(count({must(allocate_shareable(dtype::u8, {4 * one_huge_page}))}), 0);
}

int64_t anonymous_huge_kib() {
  std::ifstream totals{"/proc/self/smaps_rollup"};
  int64_t size = 0;
  for (std::string word; totals >> word;)
    if (word == "AnonHugePages:")
      totals >> size;
  return size;
}

TEST(huge_pages, back_a_tensor_after_its_second_use_and_keep_its_values) {
  auto tensor = must(view::allocate(dtype::i64, {8 << 20}));
  std::span values{tensor.data<int64_t>(), 8 << 20};
  std::iota(values.begin(), values.end(), 0);
  auto untried = anonymous_huge_kib();
  collapse_pages(reinterpret_cast<std::byte*>(huge_pages_under({&tensor, 1}).at(0).begin),
                 huge_page);
  auto before = anonymous_huge_kib();
  std::string modes;
  std::getline(std::ifstream{"/sys/kernel/mm/transparent_hugepage/enabled"}, modes);
  if (before == untried || modes.find("[madvise]") == std::string::npos)
    GTEST_SKIP() << "this kernel does not move pages on request alone";
  huge_page_upgrade pages;
  for (bool is_second : {false, true}) {
    worker_pool workers{1};
    pages.note_use(workers, {&tensor, 1});
    workers.join();
    EXPECT_EQ(anonymous_huge_kib() > before, is_second);
  }
  EXPECT_TRUE(std::ranges::equal(values, std::views::iota(0, 8 << 20)));
}

TEST(block_pool, reuses_only_blocks_that_came_back_and_keeps_none_at_rest) {
  std::vector<std::weak_ptr<void>> made;
  auto allocate = [&made](int, int64_t bytes) {
    auto block = must(view::allocate(dtype::u8, {bytes}));
    made.push_back(block.owner);
    return expected<view>{block};
  };
  auto pool = std::make_shared<block_pool>(allocate, byte_range{1, 1 << 20}, 1 << 20);
  auto held = must(pool->take(-1, 100'000));
  auto* second = must(pool->take(-1, 100'000)).data();
  EXPECT_NE(second, held.data());
  EXPECT_EQ(must(pool->take(-1, 100'001)).data(), second);
  EXPECT_EQ(made.size(), 2);
  pool->rest();
  held = {};
  EXPECT_TRUE(made[0].expired() && made[1].expired());
}

} // namespace
} // namespace shardwire::test
