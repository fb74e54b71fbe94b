#include "shardwire/transport/device/background_digest.hpp"

#include "shardwire/transport/engine/engine_core.hpp"
#include "support/digests.hpp"

namespace shardwire::test {
namespace {

class background_digests : public ::testing::Test {
protected:
  future<std::vector<digest>> start(std::vector<digest_part> parts, uint64_t seed = 0) const {
    return digest_in_background(
        *own, std::make_shared<const std::vector<digest_part>>(std::move(parts)), seed);
  }

  digest_part matrix(dtype type, int64_t rows, int64_t columns) const {
    return digest_part::of(pool.with(geometry::dense(type, {rows, columns})), {9000, 9001}, {5, 7});
  }

  /// Keeps every copy thread busy until the promise is set or dropped.
  promise<void> occupy_threads() const {
    promise<void> gate;
    for (int i = 0; i < own->core().workers.size(); ++i)
      own->core().workers.post(
          [opened = gate.get_future()] { eventually([&] { return opened.done(); }); });
    return gate;
  }

  static std::unique_ptr<engine> start_engine() {
    settings options{.token = "digests"};
    options.transport = "local";
    options.copy_threads = 3;
    return must(engine::start(options));
  }

  const std::unique_ptr<engine> own = start_engine();
  const view pool = filled(must(view::allocate(dtype::u8, {16 << 20})), 1);
};

TEST_F(background_digests, of_large_and_small_parts_equal_those_of_one_thread) {
  auto random = seeded_random();
  std::vector<digest_part> parts;
  parts.reserve(3000);
  for (int i = 0; i < 3000; ++i)
    parts.push_back(random_part(random, pool));
  parts[100] = matrix(dtype::bf16, 2001, 3001);
  parts[101] = matrix(dtype::f32, 1, 9000);
  (parts[900] = matrix(dtype::f32, 2000, 2000)).type = dtype::bf16;
  (parts[901] = matrix(dtype::u8, 4000, 4000)).samples = 9001;
  auto& turned = parts.back() = matrix(dtype::bf16, 1500, 1700);
  turned.memory = must(turned.memory.transpose(0, 1));
  auto found = must(start(parts, 5).get());
  ASSERT_EQ(found.size(), parts.size());
  for (size_t i = 0; i < parts.size(); ++i)
    ASSERT_EQ(found[i], digest_of(parts[i], 5)) << "part " << i;
}

TEST_F(background_digests, of_little_work_need_no_thread) {
  auto gate = occupy_threads();
  auto sampled = matrix(dtype::bf16, 2000, 2000);
  sampled.samples = 16;
  auto pending = start({sampled, matrix(dtype::u8, 0, 5)}, 9);
  ASSERT_TRUE(pending.done());
  EXPECT_EQ(must(pending.get()), (std::vector<digest>{digest_of(sampled, 9), 0}));
  EXPECT_TRUE(must(start({}).get()).empty());
}

TEST_F(background_digests, end_after_a_cancel_only_once_their_memory_is_let_go) {
  auto gate = occupy_threads();
  auto owners = pool.owner.use_count();
  auto pending = start({matrix(dtype::f32, 2000, 2000)});
  pending.cancel();
  EXPECT_FALSE(pending.done());
  gate.set({});
  EXPECT_TRUE(fails_with(pending.get(), errc::cancelled));
  EXPECT_EQ(pool.owner.use_count(), owners);
}

TEST_F(background_digests, refuse_malformed_parts) {
  std::vector parts(4, matrix(dtype::f32, 4, 4));
  parts[0].steps.pop_back();
  parts[1].samples = -1;
  parts[2].memory.base = nullptr;
  parts[3].type = dtype::i64;
  EXPECT_TRUE(fails_with(start({parts[0]}).get(), errc::invalid_argument, "one per dimension"));
  EXPECT_TRUE(fails_with(start({parts[1]}).get(), errc::invalid_argument, "-1 samples"));
  EXPECT_TRUE(fails_with(start({parts[2]}).get(), errc::invalid_argument, "no memory"));
  EXPECT_TRUE(fails_with(start({parts[3]}).get(), errc::plan, "only floating"));
}

} // namespace
} // namespace shardwire::test
