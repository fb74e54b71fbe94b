#include "support/digests.hpp"

#include "cuda/fixture.hpp"
#include "shardwire/transport/device/background_digest.hpp"

namespace shardwire::test {
namespace {

/// The same bytes on the host and on a GPU, with parts of both.
struct mirrored_parts {
  explicit mirrored_parts(int64_t bytes)
      : on_host(filled(must(view::allocate(dtype::u8, {bytes})), 1)) {}

  view upload(const view& target) const { return filled(target, 1); }

  /// Takes a part of `on_host`, and asks for the same one of `copy`.
  void add(digest_part part, const view& copy) {
    wanted.push_back(digest_of(part, seed));
    auto skipped = part.memory.base - on_host.base;
    part.memory = copy.with(part.memory.geometry);
    part.memory.base += skipped;
    parts->push_back(std::move(part));
  }

  digest_part block(dtype type, const dims& shape, int64_t skipped = 0) const {
    auto layout = geometry::dense(type, shape);
    layout.offset = skipped;
    return digest_part::of(on_host.with(layout), shape, dims(shape.size()));
  }

  future<std::vector<digest>> start(engine& own) const {
    return digest_in_background(own, parts, seed);
  }

  const uint64_t seed = 11;
  view on_host;
  std::shared_ptr<std::vector<digest_part>> parts = std::make_shared<std::vector<digest_part>>();
  std::vector<digest> wanted;
};

TEST_F(gpu, digests_equal_the_hosts) {
  auto own = start("local");
  auto random = seeded_random();
  constexpr int64_t bytes = 4 << 20;
  mirrored_parts all{bytes};
  std::vector copies{all.on_host, all.upload(allocate_mapped(dtype::u8, {bytes}, true))};
  for (int index = 0; index < must(cuda::device_count()); ++index)
    copies.push_back(all.upload(allocate_classic(dtype::u8, {bytes}, index)));
  for (int i = 0; i < 2000; ++i)
    all.add(random_part(random, all.on_host), copies[i % copies.size()]);
  // Large enough for several blocks of threads, and to hold NaNs of each dtype.
  for (auto from : {dtype::f16, dtype::bf16, dtype::f32, dtype::f64})
    for (auto to : {dtype::f16, dtype::bf16, dtype::f32, dtype::f64})
      for (int64_t samples : {0, 700}) {
        auto part = all.block(from, {300, 1024});
        part.type = to;
        part.samples = samples;
        all.add(part, copies.back());
      }
  auto [first, second] = std::pair{all.start(*own), all.start(*own)};
  auto found = must(first.get());
  for (size_t i = 0; i < all.wanted.size(); ++i)
    ASSERT_EQ(found.at(i), all.wanted[i]) << "part " << i;
  EXPECT_EQ(must(second.get()), all.wanted);
}

TEST_F(gpu, digests_of_more_work_than_one_launch_takes_are_whole) {
  auto own = start("local");
  mirrored_parts all{1 << 20};
  auto copy = all.upload(allocate_classic(dtype::u8, {1 << 20}));
  for (int i = 0; i < 8190; ++i)
    all.add(all.block(dtype::u8, {3}, i), copy);
  all.add(all.block(dtype::u8, {300'001}), copy); // Its tasks are in two launches.
  for (int i = 0; i < 5000; ++i) {                // These run out of loops first.
    auto deep = all.block(dtype::u8, {2, 2, 2, 2, 2, 2}, i);
    deep.steps = {243, 81, 27, 9, 3, 1};
    all.add(deep, copy);
  }
  EXPECT_EQ(must(all.start(*own).get()), all.wanted);
}

TEST_F(gpu, digests_refuse_views_that_are_not_where_they_claim) {
  auto own = start("local");
  mirrored_parts all{64};
  auto copy = all.upload(allocate_classic(dtype::u8, {64}));
  all.add(all.block(dtype::f32, {4}), copy);
  auto refusal = [&](const std::function<void(view&)>& spoil) {
    all.parts->resize(1);
    spoil(all.parts->emplace_back(digest_part{all.parts->front()}).memory);
    return all.start(*own).get();
  };
  constexpr auto bad = errc::invalid_argument;
  EXPECT_TRUE(fails_with(refusal([&](view& one) { one.base = all.on_host.base; }), bad, "not in"));
  EXPECT_TRUE(fails_with(refusal([](view& one) { one.device.index = 7; }), bad, "not 7"));
  EXPECT_TRUE(fails_with(refusal([](view& one) { ++one.base; }), bad, "aligned"));
  EXPECT_TRUE(fails_with(refusal([](view& one) { one.geometry.shape = {1LL << 36}; }), bad));
}

TEST_F(gpu_double, digests_of_many_parts_take_few_driver_calls) {
  auto own = start("local");
  mirrored_parts all{1 << 20};
  auto copy = all.upload(allocate_classic(dtype::u8, {1 << 20}));
  for (int i = 0; i < 20'000; ++i) {
    auto part = all.block(dtype::bf16, {16, 64}, 16 * i);
    part.samples = 2;
    all.add(part, copy);
  }
  must(all.start(*own).get());
  std::map<std::string, int64_t> calls{{"cuLaunchKernel", 3},
                                       {"cuPointerGetAttributes", 3},
                                       {"cuMemAlloc_v2", 0},
                                       {"cuMemHostRegister_v2", 0},
                                       {"cuModuleLoadData", 0}};
  for (auto& [name, total] : calls) {
    ASSERT_GT(count(name.c_str()), 0) << name;
    total += count(name.c_str());
  }
  EXPECT_EQ(must(all.start(*own).get()), all.wanted);
  for (const auto& [name, total] : calls)
    EXPECT_LE(count(name.c_str()), total) << name;
}

TEST_F(gpu_double, a_digest_fails_with_the_driver_and_the_next_one_works) {
  auto own = start("local");
  mirrored_parts all{4096};
  CUcontext fresh = nullptr; // So that loading the kernel fails too.
  driver_function<CUresult(CUcontext*, unsigned, CUdevice)>("cuCtxCreate_v2")(&fresh, 0, 0);
  auto copy = all.upload(must(cuda::allocate(fresh, 4096)));
  CU(cuCtxPopCurrent, &fresh);
  all.add(all.block(dtype::f32, {1024}), copy);
  int failures = 0;
  for (int64_t nth = 1;; ++nth) {
    fail_call(nth);
    auto found = all.start(*own).get();
    bool has_failed = fail_call(0);
    failures += found ? 0 : 1;
    EXPECT_TRUE(found ? *found == all.wanted : has_failed) << "call " << nth;
    if (!has_failed)
      break;
  }
  EXPECT_GE(failures, 3);
  EXPECT_EQ(must(all.start(*own).get()), all.wanted);
}

} // namespace
} // namespace shardwire::test
