// Host memory that is freed and mapped again at the same address, on the double of verbs.

#include "shardwire/transport/shm/shareable.hpp"
#include "support/tensors.hpp"
#include "transport/fake_verbs/fake_verbs.hpp"
#include "transport/growing_allocator.hpp"
#include "transport/mapped_pages.hpp"

namespace shardwire::test {
namespace {

class remapped : public ::testing::Test {
protected:
  static constexpr int64_t page = 4096;
  static constexpr int64_t size = 64 * page;

  static view fresh(uint64_t seed) { return filled(must(view::allocate(dtype::u8, {size})), seed); }
  static batch prepare(direction way, const handle& remote, const view& local) {
    transfer_item item{remote, local};
    return must(batch::prepare(way, {&item, 1}));
  }

  void remap(int64_t first_page = 0, int64_t pages = size / page) {
    nics.remap(local.base + first_page * page, pages * page);
  }

  fake_verbs nics{{{"fake0"}, {"fake1"}}};
  settings options{.token = "t", .transport = "verbs"};
  std::unique_ptr<engine> peer = must(engine::start(options));
  std::unique_ptr<engine> own = must(engine::start(options));
  view theirs = fresh(1);
  buffer remote = must(peer->expose(theirs, {access_rights::read_write}));
  view local = mapped_pages(size);
};

TEST_F(remapped, a_prepared_read_fills_the_pages_that_are_there_now) {
  auto read = prepare(direction::read, remote.handle(), local);
  must(own->post(read).get());
  uint64_t seed = 1;
  for (auto [first, pages] : {std::pair{0, 64}, {0, 1}, {21, 1}, {63, 1}}) {
    remap(first, pages);
    filled(theirs, ++seed);
    must(own->post(read).get());
    EXPECT_TRUE(bytes_of(local) == bytes_of(theirs)) << first;
    EXPECT_FALSE(nics.holds_former_pages());
  }
  auto before = own->statistics().registrations;
  EXPECT_EQ(must(own->post(read).get()).wire_bytes, size);
  EXPECT_EQ(own->statistics().registrations, before);
}

TEST_F(remapped, so_does_one_with_short_runs_and_it_touches_nothing_between_them) {
  for (int64_t run : {1, 3, 16}) {
    auto rows = local.with(geometry::dense(dtype::u8, {size / 256, 256}));
    auto columns = must(rows.slice(1, 7, 7 + run));
    auto source = must(remote.handle().with(geometry::dense(dtype::u8, {size / 256, run})));
    auto read = prepare(direction::read, source, columns);
    must(own->post(read).get());
    auto before = own->statistics().registrations;
    must(own->post(read).get());
    EXPECT_EQ(own->statistics().registrations, before) << "a short marker often equals its byte";
    remap(9, 1);
    auto rest = elements_of(must(filled(rows, 5).slice(1, 7 + run, 256)));
    must(own->post(read).get());
    EXPECT_TRUE(elements_of(columns) == bytes_of(theirs).substr(0, size / 256 * run)) << run;
    EXPECT_TRUE(elements_of(must(rows.slice(1, 7 + run, 256))) == rest);
  }
}

TEST_F(remapped, posts_that_overlap_in_time_all_fill_the_new_pages) {
  auto read = prepare(direction::read, remote.handle(), local);
  must(own->post(read).get());
  remap();
  std::array posts{own->post(read), own->post(read), own->post(read)};
  for (const auto& one : posts)
    must(one.get());
  EXPECT_TRUE(bytes_of(local) == bytes_of(theirs));
}

TEST_F(remapped, a_read_into_a_buffer_is_right_and_makes_its_handle_stale) {
  auto whole = must(own->expose(local));
  auto untouched = must(own->expose(must(local.slice(0, 0, page))));
  must(own->read(remote.handle(), local).get());
  must(peer->read(whole.handle(), fresh(0)).get());
  remap(1, 63);
  must(own->read(remote.handle(), local).get());
  EXPECT_TRUE(bytes_of(local) == bytes_of(theirs));
  EXPECT_TRUE(fails_with(peer->read(whole.handle(), fresh(0)).get(), errc::stale_handle));
  EXPECT_TRUE(peer->read(untouched.handle(), must(fresh(0).slice(0, 0, page))).get());
}

TEST_F(remapped, a_read_that_fails_leaves_no_markers) {
  auto read = prepare(direction::read, remote.handle(), local);
  must(own->post(read).get());
  remote.drop(); // Its key goes too, so nothing lands.
  EXPECT_TRUE(fails_with(own->post(read).get(), errc::stale_handle));
  EXPECT_TRUE(bytes_of(local) == bytes_of(theirs));
}

TEST_F(remapped, a_write_sends_the_pages_that_are_there_now) {
  auto holder = must(own->expose(local));
  auto write = prepare(direction::write, remote.handle(), local);
  for (uint64_t seed : {2, 3, 4}) {
    remap();
    filled(local, seed);
    must((seed < 4 ? own->post(write) : own->write(remote.handle(), local)).get());
    EXPECT_TRUE(bytes_of(theirs) == bytes_of(local)) << seed;
  }
}

TEST_F(remapped, a_prepared_write_from_memory_that_is_known_registers_once) {
  auto scanned = std::make_shared<growing_allocator>();
  own->set_scanner(scanned);
  scanned->map(0, size / growing_allocator::chunk);
  for (const auto& source :
       {must(allocate_shareable(dtype::u8, {size})), scanned->tensor(0, size)}) {
    auto write = prepare(direction::write, remote.handle(), source);
    must(own->post(write).get());
    auto before = own->statistics().registrations;
    must(own->post(write).get());
    EXPECT_EQ(own->statistics().registrations, before);
  }
}

TEST_F(remapped, a_new_buffer_has_the_new_pages_while_an_old_one_lives) {
  auto old = must(own->expose(local));
  remap();
  auto exposed = must(own->expose(filled(local, 2)));
  must(peer->read(exposed.handle(), theirs).get());
  EXPECT_TRUE(bytes_of(theirs) == bytes_of(local));
}

} // namespace
} // namespace shardwire::test
