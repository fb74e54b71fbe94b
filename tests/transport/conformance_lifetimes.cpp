// Local memory that is replaced, or given up, while something of the engine's still names it.

#include "transport/conformance.hpp"
#include "transport/mapped_pages.hpp"

namespace shardwire::test {
namespace {

constexpr int64_t mapped_size = 256 << 10;

TEST_P(remote_conformance, a_batch_moves_the_pages_that_are_mapped_when_it_is_posted) {
  if (on_gpu())
    GTEST_SKIP() << "gpu_test remaps the memory of a GPU";
  transfer_item item{expose({mapped_size}, 1, access_rights::read_write),
                     mapped_pages(mapped_size)};
  auto read = must(batch::prepare(direction::read, {&item, 1}));
  auto write = must(batch::prepare(direction::write, {&item, 1}));
  for (uint64_t seed : {2, 3, 4}) {
    map_pages(mapped_size, item.local.base);
    must(own->post(read).get());
    EXPECT_TRUE(bytes_of(item.local) == bytes_of(on_host(dtype::u8, {mapped_size}, seed - 1)));
    map_pages(mapped_size, item.local.base);
    filled(item.local, seed);
    must(own->post(write).get());
    EXPECT_TRUE(owner->content(item.remote) == bytes_of(item.local));
  }
}

TEST_P(conformance, dropping_the_future_of_a_view_with_no_owner_waits_for_its_end) {
  auto remote = expose({mapped_size}, 1, access_rights::read_write);
  auto kept = make_like(remote);
  auto ownerless = kept;
  ownerless.owner.reset();
  own->read(remote, ownerless);
  EXPECT_TRUE(bytes_of(kept) == bytes_of(make_like(remote, 1)));
  filled(kept, 2);
  own->write(remote, ownerless).then([](const auto&) { return expected<void>{}; });
  filled(kept, 3);
  EXPECT_TRUE(reads_as(remote, 2));
  own->convert(make_like(remote, 4), ownerless);
  EXPECT_TRUE(bytes_of(kept) == bytes_of(make_like(remote, 4)));
}

TEST_P(conformance, but_not_if_a_callback_will_hear_of_the_end) {
  auto remote = expose({1000}, 1);
  auto kept = make_like(remote);
  auto ownerless = kept;
  ownerless.owner.reset();
  promise<void> ready;
  promise<transfer_report> heard;
  own->read(remote, ownerless, {.ready = ready.get_future()}).on_done([heard](const auto& result) {
    heard.set(result);
  });
  ready.set({});
  must(heard.get_future().get());
  EXPECT_TRUE(bytes_of(kept) == bytes_of(make_like(remote, 1)));
}

} // namespace
} // namespace shardwire::test
