// Large reads over TCP, which use several connections and the copy threads.

#include "support/tensors.hpp"
#include "transport/agent.hpp"

namespace shardwire::test {
namespace {

using namespace std::chrono_literals;

class tcp_streams : public testing::Test {
protected:
  static handle expose(agent& owner) {
    return owner.expose(memory_kind::ordinary, dtype::u8, shape, 1);
  }

  void check_read(const handle& source) {
    must(own->read(source, filled(target, 2)).get());
    EXPECT_TRUE(bytes_of(target) == wanted);
  }

  /// As `check_read`, and gives how many connections stay beside those of a small read.
  int64_t spare_streams_after_read(const handle& source, int64_t expected) {
    must(own->read(must(source.slice(0, 0, 1)), must(target.block({0, 0}, {1, shape[1]}))).get());
    auto before = open_descriptors();
    check_read(source);
    static_cast<void>(eventually([&] { return open_descriptors() - before == expected; }));
    check_read(source);
    return open_descriptors() - before;
  }

  inline static const dims shape{4001, 10'007};
  settings options{.token = "streams", .transport = "tcp", .copy_threads = 3};
  std::unique_ptr<engine> own = must(engine::start(options));
  view target = must(view::allocate(dtype::u8, shape));
  std::string wanted = bytes_of(filled(target, 1));
};

TEST_F(tcp_streams, peers_share_one_spare_for_each_further_thread) {
  agent first{options};
  agent second{options};
  auto other = expose(second);
  auto at_rest = open_descriptors();
  EXPECT_EQ(spare_streams_after_read(expose(first), 2), 2);
  EXPECT_EQ(spare_streams_after_read(other, 0), 0);
  first.kill();
  ASSERT_TRUE(eventually([&] { return open_descriptors() <= at_rest + 1; }));
  EXPECT_EQ(spare_streams_after_read(other, 2), 2);
}

TEST_F(tcp_streams, no_thread_lands_a_byte_after_a_cancel) {
  agent owner{options};
  auto source = expose(owner);
  auto endless =
      must(batch::prepare(direction::read, std::vector<transfer_item>(1000, {source, target})));
  for (int round = 0; round < 10; ++round) {
    auto result = own->post(endless);
    EXPECT_TRUE(fails_with(result.get(1ms + round * 700us), errc::deadline));
    std::memset(target.data(), 0, target.geometry.bytes());
    std::this_thread::sleep_for(20ms);
    ASSERT_EQ(bytes_of(target).find_first_not_of('\0'), std::string::npos);
  }
  check_read(source);
}

} // namespace
} // namespace shardwire::test
