// Success means the right bytes.

#include <sys/mman.h>

#include "shardwire/tensor/kernels/copy.hpp"
#include "transport/conformance.hpp"

namespace shardwire::test {
namespace {

TEST_P(conformance, reads_and_writes_every_size) {
  // The largest is over Soft-RoCE's message limit, and no multiple of any chunk size.
  for (int64_t size : {1, 7, 4096, 65537, (9 << 20) + 3}) {
    auto remote = expose({size}, size, access_rights::read_write);
    EXPECT_TRUE(reads_as(remote, size));
    auto source = make_like(remote, 5);
    auto report = must(own->write(remote, source).get());
    EXPECT_TRUE(owner->content(remote) == bytes_of(source)) << size;
    EXPECT_EQ(report.useful_bytes, size);
    EXPECT_EQ(report.wire_bytes, size);
    EXPECT_EQ(report.bytes_by_transport,
              (std::map<std::string, int64_t>{{options.transport, size}}));
  }
}

TEST_P(conformance, moves_scalars_empty_tensors_and_every_dtype) {
  for (const auto& traits : all_dtypes())
    EXPECT_TRUE(reads_as(owner->expose(GetParam().memory, traits.type, {}, 3), 3));
  auto empty = expose({4, 0}, 1, access_rights::read_write);
  EXPECT_TRUE(reads_as(empty, 1));
  EXPECT_EQ(must(own->write(empty, make_like(empty)).get()).wire_bytes, 0);
  EXPECT_EQ(must(own->read({}).get()).wire_bytes, 0);
}

TEST_P(conformance, any_strides_on_either_side_touch_only_their_elements) {
  auto random = seeded_random();
  dims room{6, 12, 20};
  auto remote = owner->expose(GetParam().memory, dtype::bf16, room, 1, access_rights::read_write);
  auto mirror = on_host(dtype::bf16, room, 1);
  for (int round = 0; round < 40; ++round) {
    dims shape{pick(random, 1, 4), pick(random, 1, 6), pick(random, 1, 12)};
    auto there = random_slice(random, remote.geometry(), shape);
    auto local = make(dtype::bf16, {12, 12, 12}, round);
    auto wanted = on_host(dtype::bf16, {12, 12, 12}, round);
    auto here = random_slice(random, must(local.geometry.transpose(round % 3, 2)), shape);
    if (round % 2 == 0) {
      auto report = must(own->read(must(remote.with(there)), local.with(here)).get());
      must(copy(mirror.with(there), wanted.with(here)));
      ASSERT_EQ(report.wire_bytes, there.bytes());
    } else {
      must(own->write(must(remote.with(there)), local.with(here)).get());
      must(copy(wanted.with(here), mirror.with(there)));
    }
    ASSERT_TRUE(bytes_of(local) == bytes_of(wanted)) << "round " << round;
    ASSERT_TRUE(owner->content(remote) == bytes_of(mirror)) << "round " << round;
  }
}

TEST_P(conformance, reads_more_short_rows_than_any_queue_holds) {
  auto remote = must(expose({5000, 700}, 2).slice(1, 100, 420));
  auto target = make_like(remote);
  must(own->read(remote, target).get());
  auto wanted = on_host(dtype::u8, remote.geometry().shape);
  must(copy(must(on_host(dtype::u8, {5000, 700}, 2).slice(1, 100, 420)), wanted));
  EXPECT_TRUE(bytes_of(target) == bytes_of(wanted));
}

TEST_P(conformance, a_batch_spans_buffers_and_is_posted_again_without_registering) {
  std::vector<transfer_item> items;
  for (int i = 0; i < 100; ++i) {
    auto remote = expose({i * 37}, i);
    items.push_back({remote, make_like(remote)});
  }
  auto prepared = must(batch::prepare(direction::read, items));
  must(own->post(prepared).get());
  auto warm = own->statistics();
  for (const auto& item : items)
    filled(item.local, 999);
  EXPECT_EQ(must(own->post(prepared).get()).wire_bytes, prepared.bytes());
  for (int i = 0; i < 100; ++i)
    ASSERT_EQ(bytes_of(items[i].local), bytes_of(make_like(items[i].remote, i)));
  EXPECT_EQ(own->statistics().registrations, warm.registrations);
  EXPECT_EQ(own->statistics().connections, warm.connections);
}

TEST_P(conformance, many_threads_read_at_once) {
  auto remote = expose({100000}, 4);
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int i = 0; i < 4; ++i)
    threads.emplace_back([&] {
      for (int round = 0; round < 10; ++round)
        EXPECT_TRUE(reads_as(remote, 4));
    });
}

TEST_P(conformance, bad_requests_are_refused_and_change_nothing) {
  auto remote = expose({8, 8}, 6);
  auto local = make_like(remote);
  EXPECT_TRUE(fails_with(own->write(remote, local).get(), errc::access, "read-only"));
  EXPECT_TRUE(fails_with(own->read(remote, make(dtype::u8, {64})).get(), errc::invalid_argument));
  EXPECT_TRUE(fails_with(own->read(remote, make(dtype::i8, {8, 8})).get(), errc::invalid_argument));
  EXPECT_TRUE(fails_with(own->read(remote, local.with({dtype::u8, {8, 8}, {0, 1}})).get(),
                         errc::invalid_argument, "overlaps"));
  EXPECT_TRUE(fails_with(own->read(handle{}, local).get(), errc::invalid_argument, "empty"));
  EXPECT_TRUE(fails_with(remote.with(geometry::dense(dtype::u8, {65})), errc::access));

  auto claimed = std::make_shared<buffer_descriptor>(remote.descriptor());
  claimed->rights = access_rights::read_write;
  EXPECT_TRUE(fails_with(own->write(must(handle::make(claimed, remote.geometry())), local).get(),
                         errc::access, "owner refused"));
  EXPECT_TRUE(reads_as(remote, 6));
}

TEST_P(conformance, a_transfer_onto_its_own_source_is_refused) {
  auto memory = make(dtype::u8, {100});
  auto exposed = must(own->expose(memory));
  auto front = must(exposed.handle().slice(0, 0, 50));
  EXPECT_TRUE(fails_with(own->read(front, must(memory.slice(0, 49, 99))).get(),
                         errc::invalid_argument, "overlap"));
  must(own->read(front, must(memory.slice(0, 50, 100))).get());
  EXPECT_EQ(bytes_of(memory).substr(0, 50), bytes_of(memory).substr(50));
  for (int i = 0; i < 40; ++i) // Warm, too.
    must(own->read(front, must(memory.slice(0, 50, 100))).get());
  EXPECT_TRUE(fails_with(own->read(front, must(memory.slice(0, 49, 99))).get(),
                         errc::invalid_argument, "overlap"));
}

TEST_P(conformance, memory_with_no_owner_may_be_replaced_once_its_transfer_is_over) {
  auto remote = expose({4096}, 1);
  auto map_page = [](void* at) {
    return ::mmap(at, 4096, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | (at != nullptr ? MAP_FIXED : 0), -1, 0);
  };
  transfer_item item{remote, view::dense(map_page(nullptr), dtype::u8, {4096}, nullptr)};
  auto kept = must(batch::prepare(direction::read, {&item, 1}));
  must(own->post(kept).get());
  map_page(item.local.base);
  must(own->read(remote, item.local).get());
  EXPECT_TRUE(bytes_of(item.local) == bytes_of(make_like(remote, 1)));
  ::munmap(item.local.base, 4096);
}

TEST_P(conformance, nothing_moves_before_the_readiness_event) {
  auto remote = expose({1000}, 7);
  ASSERT_TRUE(reads_as(remote, 7));
  auto target = make_like(remote);
  promise<void> ready;
  auto result = own->read(remote, target, {.ready = ready.get_future()});
  EXPECT_FALSE(result.wait_for(50ms));
  owner->refill(remote, 8);
  ready.set({});
  must(result.get());
  EXPECT_EQ(bytes_of(target), bytes_of(make_like(remote, 8)));

  promise<void> never;
  auto expired = own->read(remote, target, {20ms, never.get_future()}).get();
  ASSERT_TRUE(fails_with(expired, errc::deadline, "waited for its stream or `ready`"));
  EXPECT_EQ(expired.error().peer, to_string(remote.owner()));
  EXPECT_EQ(expired.error().tensor, "weights");
}

TEST_P(remote_conformance, a_warm_transfer_needs_no_running_owner) {
  if (!is_one_sided())
    GTEST_SKIP() << "on this route the owner does a NIC's work";
  auto remote = expose({3 << 20}, 9, access_rights::read_write);
  must(own->write(remote, make_like(remote, 10)).get());
  owner->freeze();
  EXPECT_TRUE(reads_as(remote, 10));
  must(own->write(remote, make_like(remote, 11)).get());
  EXPECT_TRUE(reads_as(remote, 11));
}

} // namespace
} // namespace shardwire::test
