// Memory from an allocator that grows, shrinks and refills, as a source and as a destination.

#include "transport/conformance.hpp"
#include "transport/growing_allocator.hpp"

namespace shardwire::test {
namespace {

constexpr auto chunk = growing_allocator::chunk;

TEST_P(conformance, a_growing_segment_registers_its_tail_and_keeps_old_handles) {
  auto memory = std::make_shared<growing_allocator>();
  own->set_scanner(memory);
  memory->map(0, 2);
  auto first = filled(memory->tensor(0, 1000), 1);
  auto old = must(own->expose(first));
  memory->map(2, 2);
  auto spanning = filled(memory->tensor(2 * chunk - 5000, 10000), 2);
  auto grown = must(own->expose(spanning, {access_rights::read_write}));
  EXPECT_EQ(own->statistics().registrations, 2);
  EXPECT_EQ(own->statistics().registered_bytes, 4 * chunk);
  EXPECT_EQ(grown.handle().descriptor().routes.at(0).extents.size(),
            is_rdma(options.transport) ? 2 : 1);
  EXPECT_EQ(must(owner->read(old.handle())).bytes, bytes_of(first));
  auto backwards = must(grown.handle().slice(0, 9000, 100, -7));
  EXPECT_EQ(must(owner->read(backwards)).bytes,
            elements_of(must(spanning.slice(0, 9000, 100, -7))));

  owner->start_writing(grown.handle(), 3, 1);
  must(owner->finish());
  EXPECT_TRUE(bytes_of(spanning) == bytes_of(make_like(grown.handle(), 3)));
  must(own->read(expose({10000}, 4), spanning).get());
  EXPECT_TRUE(must(owner->read(grown.handle())).bytes == bytes_of(make_like(grown.handle(), 4)));
}

TEST_P(conformance, pages_that_came_back_at_the_same_address_are_the_ones_moved) {
  auto remote = expose({2 * chunk}, 1);
  auto arriving = bytes_of(make_like(remote, 1));
  for (auto talents : {scanner_talents{true, false}, scanner_talents{false, true},
                       scanner_talents{false, false}}) {
    auto memory = std::make_shared<growing_allocator>(talents);
    own->set_scanner(memory);
    memory->map(0, 6);
    // It keeps the segment's first registration in use throughout.
    auto anchor = must(own->expose(filled(memory->tensor(0, 100), 2)));
    uint64_t seed = 10;
    auto use = [&](int64_t offset) {
      auto tensor = filled(memory->tensor(offset, 2 * chunk), ++seed);
      auto exposed = must(own->expose(tensor));
      EXPECT_TRUE(must(owner->read(exposed.handle())).bytes == bytes_of(tensor)) << seed;
      exposed.drop();
      must(own->read(remote, tensor).get());
      EXPECT_TRUE(bytes_of(tensor) == arriving) << seed;
      return exposed.handle();
    };
    auto old = use(2 * chunk);
    memory->unmap(3); // Splits.
    use(4 * chunk);
    memory->map(3); // Merges, with other pages in the middle.
    use(2 * chunk);
    memory->unmap(2, 4); // Shrinks, and comes back as it was.
    memory->map(2, 4);
    use(2 * chunk);
    EXPECT_TRUE(fails_with(owner->read(old), errc::stale_handle));
    EXPECT_TRUE(owner->read(anchor.handle()));
  }
}

TEST_P(remote_conformance,
       a_dropped_buffer_that_a_peer_still_holds_proves_nothing_about_its_pages) {
  for (auto talents : {scanner_talents{true, false}, scanner_talents{false, true}}) {
    auto memory = std::make_shared<growing_allocator>(talents);
    own->set_scanner(memory);
    memory->map(0, 2);
    auto old = must(own->expose(memory->tensor(0, 2 * chunk), {access_rights::read_write}));
    owner->start_writing(old.handle(), 1, 1);
    must(owner->finish());
    owner->freeze(); // It cannot say that it has let go.
    old.drop();
    memory->unmap(1);
    memory->map(1);
    auto before = own->statistics().registrations;
    auto tensor = filled(memory->tensor(0, 2 * chunk), 2);
    auto exposed = must(own->expose(tensor));
    EXPECT_GT(own->statistics().registrations, before);
    owner->resume();
    EXPECT_TRUE(must(owner->read(exposed.handle())).bytes == bytes_of(tensor));
  }
}

TEST_P(conformance, a_whole_segment_replaced_while_idle_is_registered_anew) {
  for (bool with_scanner : {true, false}) {
    auto memory = std::make_shared<growing_allocator>(scanner_talents{.expandable = false});
    own->set_scanner(with_scanner ? memory : nullptr);
    handle old;
    for (uint64_t seed : {1, 2}) {
      memory->map(0, 2);
      auto tensor = filled(memory->tensor(0, chunk), seed);
      auto exposed = must(own->expose(tensor));
      EXPECT_TRUE(must(owner->read(exposed.handle())).bytes == bytes_of(tensor));
      EXPECT_TRUE(!old || fails_with(owner->read(old), errc::stale_handle));
      old = exposed.handle();
      exposed.drop();
      tensor = {};
      ASSERT_TRUE(eventually([&] { return !memory->is_in_use(0); }));
      memory->unmap(0, 2);
    }
  }
}

} // namespace
} // namespace shardwire::test
