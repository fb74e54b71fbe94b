// Small reads that have been repeated until the caller's own thread makes them.

#include "shardwire/tensor/kernels/copy.hpp"
#include "shardwire/transport/engine/engine_core.hpp"
#include "transport/conformance.hpp"

namespace shardwire::test {
namespace {

void warm_up(engine& own, const handle& source, const view& target) {
  for (int i = 0; i < 200; ++i)
    must(own.read(source, target).get());
}

TEST_P(conformance, warm_small_reads_give_the_bytes_that_were_asked_for) {
  auto source = expose({40, 64}, 1);
  auto whole = on_host(dtype::u8, {40, 64}, 1);
  auto random = seeded_random();
  auto before = bytes_moved();
  for (int i = 0; i < 200; ++i) {
    std::vector<transfer_item> items;
    std::vector<view> wanted;
    for (int piece = 0; piece < 2; ++piece) {
      auto there = random_slice(random, whole.geometry, {3, 5});
      auto room = on_host(dtype::u8, {8, 12});
      items.push_back(
          {must(source.with(there)), room.with(random_slice(random, room.geometry, {3, 5}))});
      wanted.push_back(whole.with(there));
    }
    ASSERT_EQ(must(own->read(items).get()).useful_bytes, 30);
    for (int piece = 0; piece < 2; ++piece)
      ASSERT_EQ(elements_of(items[piece].local), elements_of(wanted[piece]));
  }
  EXPECT_GE(bytes_moved() - before, 200 * 30);
}

TEST_P(remote_conformance, a_warm_small_read_needs_neither_loop) {
  if (!GetParam().one_sided || GetParam().fake_nics || on_gpu())
    GTEST_SKIP() << "it has no shortcut that is sure to be in time";
  auto source = expose({8}, 1);
  auto target = make_like(source);
  warm_up(*own, source, target);
  auto is_done_at_once = [&] {
    std::optional<future<transfer_report>> result;
    bool is_done = false;
    for (int i = 0; i < 100 && !is_done; ++i) {
      filled(target, 3);
      own->core().loop->run_and_wait(
          [&] { is_done = (result = own->read(source, target))->done(); });
      must(result->get());
    }
    return is_done;
  };
  ASSERT_TRUE(eventually(is_done_at_once));
  owner->freeze();
  EXPECT_TRUE(eventually(is_done_at_once));
  EXPECT_EQ(bytes_of(target), bytes_of(make_like(source, 1)));
  owner->resume();
}

TEST_P(conformance, a_warm_small_read_is_stale_right_after_the_drop) {
  auto other = expose({8}, 2);
  for (int round = 0; round < 3; ++round) {
    auto source = expose({8}, 1);
    auto target = make_like(source);
    warm_up(*own, source, target);
    owner->drop(source);
    EXPECT_TRUE(fails_with(own->read(source, target).get(), errc::stale_handle));
    EXPECT_TRUE(reads_as(other, 2));
    warm_up(*own, other, target);
    owner->free(source); // Its key may go with it, and using that breaks a queue pair.
    EXPECT_TRUE(fails_with(own->read(source, target).get(), errc::stale_handle));
  }
}

TEST_P(remote_conformance, a_warm_small_read_fails_right_after_its_owner_is_killed) {
  auto source = expose({8}, 1);
  auto target = make_like(source);
  warm_up(*own, source, target);
  // The loop is held up, so that it cannot have noticed the death first.
  std::optional<future<transfer_report>> result;
  own->core().loop->run_and_wait([&] {
    owner->kill();
    result = own->read(source, target);
  });
  EXPECT_TRUE(fails_with(result->get(), errc::peer_lost));
}

TEST_P(remote_conformance, a_late_answer_to_a_small_read_lands_nowhere) {
  if (is_one_sided())
    GTEST_SKIP() << "its owner does not answer reads";
  auto first = expose({8}, 1);
  auto second = expose({8}, 2);
  auto target = make_like(first);
  warm_up(*own, first, target);
  owner->freeze();
  EXPECT_TRUE(fails_with(own->read(first, target, {.timeout = 50ms}).get(), errc::deadline));
  auto quiet = bytes_of(filled(target, 3));
  owner->resume();
  for (int i = 0; i < 100; ++i)
    ASSERT_TRUE(reads_as(second, 2));
  EXPECT_EQ(bytes_of(target), quiet);
}

TEST_P(remote_conformance, many_small_reads_with_narrow_gaps_are_right_each_time_and_then_stale) {
  constexpr int64_t rows = 1500;
  auto source = expose({rows, 3000}, 1);
  auto whole = on_host(dtype::u8, {rows, 3000}, 1);
  auto room = on_host(dtype::u8, {rows, 3000});
  auto wanted = on_host(dtype::u8, {rows, 3000});
  std::vector<transfer_item> items;
  for (int64_t row = 0; row < rows; ++row) {
    dims first{row, row % 7};
    dims size{1, 2990 - row};
    items.push_back({must(source.block(first, size)), must(room.block(first, size))});
    must(copy(must(whole.block(first, size)), must(wanted.block(first, size))));
  }
  auto prepared = must(batch::prepare(direction::read, items));
  for (int post = 0; post < 2; ++post) {
    must(copy(on_host(dtype::u8, {rows, 3000}), room));
    must(own->post(prepared).get());
    ASSERT_TRUE(elements_of(room) == elements_of(wanted));
  }
  owner->drop(source);
  EXPECT_TRUE(fails_with(own->post(prepared).get(), errc::stale_handle));
}

} // namespace
} // namespace shardwire::test
