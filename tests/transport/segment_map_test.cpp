#include "shardwire/transport/memory/segment_map.hpp"

#include <sys/uio.h>

#include <deque>

#include "shardwire/base/fail.hpp"
#include "shardwire/transport/shm/shareable.hpp"
#include "support/expect.hpp"
#include "transport/growing_allocator.hpp"

namespace shardwire::test {
namespace {

constexpr auto chunk = growing_allocator::chunk;
constexpr int64_t page = 4096;

std::byte* page_of(std::byte* address) {
  return address - reinterpret_cast<uintptr_t>(address) % page;
}

/// Like a NIC's, it keeps the pages that were there when it was made: it notes their numbers.
struct remembering_registration : registration {
  std::map<std::byte*, uint64_t> serials;
};

region register_pages(const memory_range& range) {
  region made{range};
  auto held = std::make_unique<remembering_registration>();
  for (auto* next = page_of(range.begin); next < range.end; next += page) {
    iovec local{&held->serials[next], 8};
    iovec remote{next, 8};
    if (::process_vm_readv(::getpid(), &local, 1, &remote, 1, 0) != 8) {
      made.registrations.emplace_back(fail(errc::io, "not mapped"));
      return made;
    }
  }
  made.registrations.emplace_back(std::move(held));
  return made;
}

class segments : public ::testing::Test {
protected:
  void start(scanner_talents talents, int64_t budget = 0) {
    memory = std::make_shared<growing_allocator>(talents);
    map = std::make_shared<segment_map>(register_pages, budget, must(logger::create("off")));
    map->set_scanner(memory);
  }

  expected<std::shared_ptr<const pin>> try_pin(const view& tensor) {
    return map->pin_all({&tensor, 1}).front();
  }
  std::shared_ptr<const pin> pin_at(int64_t offset, int64_t size = 100) {
    auto held = must(try_pin(memory->tensor(offset, size)));
    EXPECT_TRUE(has_current_pages(*held)) << "at " << offset;
    return held;
  }

  bool has_current_pages(const pin& held) const {
    auto* next = held.range.begin;
    for (const auto& part : held.parts) {
      const auto& serials =
          static_cast<const remembering_registration&>(**part.home->registrations[0]).serials;
      for (auto* at = page_of(part.range.begin); at < part.range.end; at += page)
        if (serials.at(at) != memory->serial_at(at))
          return false;
      next = part.range.begin == next ? part.range.end : nullptr;
    }
    return next == held.range.end;
  }

  counters now() const {
    counters figures;
    map->add_counters(figures);
    return figures;
  }

  std::shared_ptr<growing_allocator> memory;
  std::shared_ptr<segment_map> map;
};

TEST_F(segments, a_segment_is_registered_when_first_needed_and_scanned_only_in_doubt) {
  start({.expandable = false});
  memory->map(0, 2);
  memory->map(4, 2);
  auto first = pin_at(0);
  for (int i = 0; i < 100; ++i)
    pin_at(i * 1000);
  EXPECT_EQ(now().registrations, 1);
  EXPECT_EQ(now().registered_bytes, 2 * chunk);
  EXPECT_EQ(now().scans, 1);

  first.reset();
  EXPECT_EQ(now().idle_registered_bytes, 2 * chunk);
  pin_at(0);
  EXPECT_EQ(now().scans, 2) << "nothing held the segment, so its backing was in doubt";
  EXPECT_EQ(now().registrations, 1);
}

TEST_F(segments, a_release_count_that_stands_still_ends_all_doubt) {
  start({.names_backing = false, .counts_releases = true});
  memory->map(0, 4);
  memory->map(8, 4);
  for (int i : {0, 1, 2, 3, 8, 9, 0, 8})
    pin_at(i * chunk);
  EXPECT_EQ(now().scans, 1);
  EXPECT_EQ(now().registrations, 2);
}

TEST_F(segments, a_scan_in_the_middle_of_a_release_vouches_for_nothing_later) {
  for (bool scanned_before : {false, true}) {
    start({.names_backing = false, .counts_releases = true});
    memory->map(0, 4);
    auto anchor = scanned_before ? pin_at(0) : nullptr;
    memory->unmap(3, 1, [&] { anchor = pin_at(chunk); });
    memory->map(3);
    pin_at(3 * chunk);
  }
}

TEST_F(segments, growth_registers_only_the_tail) {
  for (auto talents : {scanner_talents{true, false}, scanner_talents{false, true}}) {
    start(talents);
    memory->map(0, 2);
    auto old = pin_at(0);
    memory->map(2, 3);
    auto spanning = pin_at(2 * chunk - 50);
    EXPECT_EQ(now().registrations, 2);
    EXPECT_EQ(now().registered_bytes, 5 * chunk);
    ASSERT_EQ(spanning->parts.size(), 2);
    EXPECT_EQ(spanning->parts[0].home, old->parts[0].home);
  }
}

TEST_F(segments, what_an_allocator_gave_back_is_unpinned_at_the_next_scan) {
  start({});
  memory->map(0, 4);
  pin_at(0);
  memory->unmap(1, 3);
  pin_at(0);
  EXPECT_EQ(now().registered_bytes, chunk);
}

TEST_F(segments, one_batch_shares_a_registration_even_with_a_scanner_that_confirms_nothing) {
  start({.names_backing = false});
  memory->map(0, 8);
  std::vector<view> tensors;
  for (int i = 1; i < 5; ++i)
    tensors.push_back(memory->tensor(i * chunk, 100));
  auto pins = map->pin_all(tensors);
  EXPECT_EQ(now().registrations, 1);
  EXPECT_EQ(now().registered_bytes, 4 * chunk);
  pins.clear();
  EXPECT_EQ(now().registered_bytes, 0);
}

TEST_F(segments, memory_that_no_scanner_knows_is_registered_by_itself) {
  start({});
  auto tensor = must(view::allocate(dtype::u8, {1000}));
  auto whole = must(try_pin(tensor));
  auto part = must(try_pin(must(tensor.slice(0, 10, 20))));
  EXPECT_EQ(now().registrations, 1);
  EXPECT_EQ(now().registered_bytes, 1000);
  whole.reset();
  part.reset();
  EXPECT_EQ(now().registered_bytes, 0);
}

TEST_F(segments, a_scanner_that_fails_throws_or_talks_nonsense_costs_only_the_sharing) {
  struct broken : segment_scanner {
    expected<std::vector<segment>> scan() override {
      if (++calls == 1)
        return fail(errc::io, "no");
      if (calls == 2)
        throw std::runtime_error{"no"};
      return std::vector<segment>{{base, chunk}, {base + 1, chunk}};
    }
    int calls = 0;
    std::byte* base = nullptr;
  };
  start({});
  memory->map(0, 2);
  auto scanner = std::make_shared<broken>();
  scanner->base = memory->tensor(0, 1).base;
  map->set_scanner(scanner);
  for (int i = 0; i < 3; ++i)
    EXPECT_EQ(pin_at(0)->parts.at(0).home->range.size(), 100);
}

TEST_F(segments, the_budget_evicts_the_longest_idle_and_then_names_itself) {
  start({.expandable = false}, 4 * chunk);
  for (int first : {0, 3, 6})
    memory->map(first, 2);
  pin_at(0);
  pin_at(3 * chunk);
  pin_at(0);
  auto third = pin_at(6 * chunk);
  EXPECT_EQ(now().evictions, 1);
  auto first = pin_at(0);
  EXPECT_EQ(now().registrations, 3) << "the second segment had been idle longest";
  auto refused = try_pin(memory->tensor(3 * chunk, 100));
  EXPECT_TRUE(fails_with(refused, errc::limit, "registration_budget of 262 kB"));
  EXPECT_TRUE(fails_with(refused, errc::limit, "ulimit -l"));
  third.reset();
  pin_at(3 * chunk);
}

TEST_F(segments, each_device_has_its_own_budget) {
  start({}, 1000);
  auto host = must(view::allocate(dtype::u8, {1000}));
  auto elsewhere = must(view::allocate(dtype::u8, {1000}));
  auto held = must(try_pin(host));
  EXPECT_TRUE(fails_with(try_pin(elsewhere), errc::limit));
  elsewhere.device = {device_kind::cuda, 1};
  EXPECT_TRUE(try_pin(elsewhere));
}

TEST_F(segments, a_tensor_fits_a_budget_that_its_segment_does_not) {
  start({}, chunk);
  memory->map(0, 8);
  EXPECT_EQ(pin_at(3 * chunk)->parts.at(0).home->range.size(), 100);
  EXPECT_TRUE(try_pin(must(allocate_shareable(dtype::u8, {100}))));
}

TEST_F(segments, old_pages_are_never_served_whatever_the_allocator_does) {
  auto random = seeded_random();
  for (int mode = 0; mode < 10; ++mode) {
    start({mode % 2 == 1, mode % 4 >= 2}, mode >= 4 && mode < 8 ? 12 * chunk : 0);
    if (mode == 8)
      map->set_scanner(nullptr);
    std::vector<std::shared_ptr<const pin>> live;
    std::deque<std::pair<view, std::shared_ptr<const segment_scan>>>
        is_scanned; // As between two actors.
    int checked = 0;
    for (int step = 0; step < 4000; ++step) {
      auto index = static_cast<int>(pick(random, 0, 14));
      if (!memory->is_mapped(index))
        memory->map(index);
      else if (!memory->is_in_use(index) && pick(random, 0, 2) == 0)
        memory->unmap(index);
      auto offset = pick(random, 0, 13 * chunk);
      auto size = pick(random, 1, pick(random, 0, 1) == 0 ? 3000 : chunk);
      if (memory->is_mapped(offset / chunk) && memory->is_mapped((offset + size - 1) / chunk)) {
        auto tensor = memory->tensor(offset, size);
        is_scanned.emplace_back(tensor, map->look_at({&tensor, 1}));
      }
      while (std::ssize(is_scanned) > pick(random, 0, 2)) {
        auto next = is_scanned.begin() + pick(random, 0, std::ssize(is_scanned) - 1);
        auto held = map->acquire({&next->first, 1}, next->second).front();
        is_scanned.erase(next);
        if (!held) {
          ASSERT_TRUE(fails_with(held, errc::limit));
          continue;
        }
        ASSERT_TRUE(has_current_pages(**held)) << "mode " << mode << ", step " << step;
        live.push_back(*held);
        ++checked;
      }
      while (std::ssize(live) > pick(random, 0, 12))
        live.erase(live.begin() + pick(random, 0, std::ssize(live) - 1));
    }
    EXPECT_GT(checked, 1000);
    live.clear();
    map->release_idle();
    EXPECT_EQ(now().registered_bytes, 0);
  }
}

} // namespace
} // namespace shardwire::test
