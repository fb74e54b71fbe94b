// Finding and applying deltas on a GPU, beside the host's doing the same.

#include "cuda/fixture.hpp"
#include "services/sync/transform_scenarios.hpp"
#include "shardwire/transport/device/background_delta.hpp"

namespace shardwire::test {
namespace {

/// Gives about one element in `every` other bits.
void change_some(const view& dense, int64_t every, uint64_t seed) {
  std::mt19937_64 random{seed};
  auto size = size_of(dense.geometry.type);
  for (int64_t i = 0; i < dense.geometry.elements(); ++i)
    if (random() % every == 0)
      for (int64_t byte = 0; byte < size; ++byte)
        dense.data<uint8_t>()[i * size + byte] = random();
}

view clone_in(engine& own, const view& values, memory_kind kind) {
  auto copy = allocate(kind, values.geometry.type, values.geometry.shape);
  must(own.convert(values, copy).get());
  return copy;
}

/// These start coroutines outside any actor, which then go on in whichever thread ends a step, the
/// loop's too. The tests of weight sync see to it that a service's do not.
class gpu_deltas : public gpu {
protected:
  void TearDown() override {}
};

TEST_F(gpu_deltas, a_scan_gives_the_hosts_deltas_digests_and_copy) {
  auto own = start("local");
  const dims shape{301, 1003}; // Several segments, and tasks that end within rows.
  for (auto type : {dtype::u8, dtype::i16, dtype::i32, dtype::i64})
    for (int64_t every : {1, 50, 1 << 30}) {
      auto before = make(shape, 1, type, memory_kind::ordinary);
      auto after = clone_in(*own, before, memory_kind::ordinary);
      change_some(after, every, 2);
      std::vector<delta_scan> scans;
      std::vector<view> now;
      for (auto kind : {memory_kind::ordinary, memory_kind::gpu}) {
        scans.push_back({delta_scan::task::compare,
                         {400, 1003},
                         {{50, 0}, shape},
                         clone_in(*own, before, kind),
                         "",
                         {{{{50, 0}, shape}, true}, {{{0, 500}, {200, 77}}, true}}});
        now.push_back(clone_in(*own, after, kind));
      }
      scan_scratch scratch;
      must(scan_in_background(*own, scans, now, scratch).get());
      EXPECT_TRUE(bytes_of(scans[1].copy) == bytes_of(after));
      for (size_t reader : {0, 1}) {
        const auto& [wanted, found] = std::tie(scans[0].readers[reader], scans[1].readers[reader]);
        EXPECT_EQ(found.sum, wanted.sum);
        EXPECT_EQ(found.wants_delta, every > 1);
        EXPECT_EQ(found.delta.empty(), every != 50);
        EXPECT_TRUE(found.delta == wanted.delta) << to_string(type) << " " << every;
      }
    }
}

TEST_F(gpu_deltas, slabs_that_take_turns_with_the_scratch_memory_each_get_their_own_delta) {
  auto own = start("local");
  const dims shape{(1 << 20) + 1}; // Two would not fit the scratch of one group.
  auto before = make(shape, 1, dtype::i64, memory_kind::ordinary);
  std::vector<delta_scan> scans;
  std::vector<view> now;
  for (uint64_t seed : {1, 2, 3}) {
    auto after = clone_in(*own, before, memory_kind::ordinary);
    change_some(after, 1000, seed);
    for (auto kind : {memory_kind::ordinary, memory_kind::gpu}) {
      scans.push_back({delta_scan::task::compare,
                       shape,
                       box::whole(shape),
                       clone_in(*own, before, kind),
                       "",
                       {{box::whole(shape), true}}});
      now.push_back(clone_in(*own, after, kind));
    }
  }
  scan_scratch scratch;
  must(scan_in_background(*own, scans, now, scratch).get());
  for (size_t i = 0; i < scans.size(); i += 2) {
    const auto& [wanted, found] = std::tie(scans[i].readers[0], scans[i + 1].readers[0]);
    EXPECT_EQ(found.sum, wanted.sum);
    EXPECT_TRUE(!found.delta.empty() && found.delta == wanted.delta) << i;
  }
}

TEST_F(gpu_deltas, a_chain_of_deltas_patches_strided_and_misaligned_memory_as_on_the_host) {
  auto own = start("local");
  auto random = seeded_random();
  for (auto type : {dtype::u8, dtype::i16, dtype::i32, dtype::i64})
    for (int64_t skew : {0, 1}) {
      auto size = size_of(type);
      auto layout = must(geometry::dense(type, {500, 400}).transpose(0, 1));
      change_list changes;
      for (int version = 0; version < 3; ++version) // Together they are more than a table holds.
        for (auto position = pick(random, 0, 2); position < 200'000; position += pick(random, 1, 5))
          changes.positions.push_back(position);
      changes.steps.resize(changes.positions.size() * size);
      std::ranges::generate(changes.steps, [&] { return std::byte(random()); });
      std::vector<view> blocks;
      std::vector<patch> patches;
      for (auto kind : {memory_kind::ordinary, memory_kind::gpu}) {
        auto target =
            blocks.emplace_back(make({layout.bytes() + 1}, 1, dtype::u8, kind)).with(layout);
        target.base += skew;
        patches.push_back({digest_part::of(target, layout.shape, {0, 0}), 0, "w", changes});
      }
      must(patch_in_background(*own, patches, base_check::done_already).get());
      EXPECT_TRUE(bytes_of(blocks[1]) == bytes_of(blocks[0])) << to_string(type) << " " << skew;
      patches.erase(patches.begin());
      EXPECT_TRUE(fails_with(patch_in_background(*own, patches, base_check::before_each).get(),
                             errc::mismatch, "written to since"));
      EXPECT_TRUE(bytes_of(blocks[1]) == bytes_of(blocks[0]));
    }
}

TEST_F(gpu_double, a_full_gpu_keeps_the_copy_on_the_host_or_sends_one_version_whole) {
  auto* limit_memory = driver_function<void(int64_t)>("fake_cuda_limit_memory");
  const dims shape{200, 500};
  auto on_device = [](dtype type, const dims& sizes) { return allocate_classic(type, sizes); };
  for (int64_t full_at : {1, 2}) {
    auto node = start_node("shm");
    auto whole = random_weights(dtype::bf16, shape, 1);
    cut_trainers trainers{
        node, whole, {box::whole(shape)}, on_device, publish_mode::zero_copy, {.deltas = true}};
    auto live = on_device(dtype::bf16, shape);
    auto in = must(node->make_subscriber(trainers.handles, {{"w", live}}));
    for (int64_t version = 1; version <= 3; ++version) {
      nudge(whole, version);
      trainers.publish(whole, version);
      limit_memory(version == full_at ? 1 : 0);
      auto pulled = in.pull().get();
      limit_memory(0);
      must(pulled);
      EXPECT_TRUE(bytes_of(live) == bytes_of(whole));
      EXPECT_EQ(in.last_pull().patched_bytes > 0, version > 1 && version != full_at)
          << full_at << " " << version;
    }
  }
}

} // namespace
} // namespace shardwire::test
