// What the conformance suite does not ask of libfabric: its shared endpoint, and its holds.

#include "support/tensors.hpp"
#include "transport/agent.hpp"

namespace shardwire::test {
namespace {

class libfabric : public ::testing::Test {
protected:
  static constexpr int64_t size = 1 << 20;

  void SetUp() override {
    auto started = engine::start(options);
    if (!started && started.error().cause.find("built without") != std::string::npos)
      GTEST_SKIP() << started.error().cause;
    own = must(std::move(started));
  }

  static view bytes(uint64_t seed) { return filled(must(view::allocate(dtype::u8, {size})), seed); }

  const settings options{.token = "libfabric", .transport = "libfabric"};
  std::unique_ptr<engine> own;
};

TEST_F(libfabric, stopping_the_requests_to_a_frozen_peer_restarts_no_other_transfer) {
  agent frozen{options};
  agent healthy{options};
  auto stuck = frozen.expose(memory_kind::ordinary, dtype::u8, {size}, 1);
  auto good = healthy.expose(memory_kind::ordinary, dtype::u8, {size}, 2);
  auto stuck_target = bytes(0);
  auto good_target = bytes(0);
  must(own->read(stuck, stuck_target).get());
  frozen.freeze();
  auto progress = std::make_shared<transfer_progress>();
  auto endless =
      own->read(std::vector<transfer_item>(200'000, {good, good_target}), {.progress = progress});
  ASSERT_TRUE(eventually([&] { return progress->bytes > 0; }));
  EXPECT_TRUE(fails_with(own->read(stuck, stuck_target, {std::chrono::milliseconds{100}}).get(),
                         errc::deadline));
  auto poison = bytes_of(filled(stuck_target, 3));
  frozen.resume();
  EXPECT_TRUE(eventually(
      [&, before = progress->bytes.load()] { return progress->bytes > before + 100 * size; }));
  endless.cancel();
  EXPECT_TRUE(fails_with(endless.get(), errc::cancelled));
  EXPECT_EQ(own->statistics().retries, 0);
  EXPECT_TRUE(bytes_of(good_target) == healthy.content(good));
  EXPECT_TRUE(bytes_of(stuck_target) == poison);
}

TEST_F(libfabric, a_frozen_reader_keeps_dropped_memory_only_for_a_while) {
  agent reader{options};
  auto memory = bytes(1);
  std::weak_ptr<void> watched = memory.owner;
  auto exposed = must(own->expose(std::exchange(memory, {})));
  auto other = must(own->expose(bytes(2)));
  must(reader.read(exposed.handle()));
  reader.freeze();
  exposed.drop();
  EXPECT_FALSE(watched.expired()) << "its provider may still be sending from it";
  EXPECT_TRUE(eventually([&] { return watched.expired(); }));
  reader.resume();
  EXPECT_TRUE(must(reader.read(other.handle())).bytes == bytes_of(bytes(2)));
}

} // namespace
} // namespace shardwire::test
