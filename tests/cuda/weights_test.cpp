// Weight sync with tensors on GPUs.

#include "cuda/fixture.hpp"
#include "services/sync/transform_scenarios.hpp"
#include "shardwire/tensor/kernels/convert.hpp"
#include "support/overflows.hpp"
#include "transport/fake_verbs/fake_verbs.hpp"

namespace shardwire::test {
namespace {

struct sync_case {
  std::string name;
  std::string transport;
  std::string machine; ///< For FAKE_CUDA, which only verbs needs.
  bool has_ipc = true;
};

std::ostream& operator<<(std::ostream& out, const sync_case& one) {
  return out << one.name;
}

constexpr int64_t side = 200;

class gpu_sync : public gpu, public ::testing::WithParamInterface<sync_case> {
protected:
  void SetUp() override {
    gpu::SetUp();
    if (IsSkipped())
      return;
    if (GetParam().transport == "verbs") {
      if (!is_gpu_double())
        GTEST_SKIP() << "the double of verbs needs the driver's";
      nics.emplace(std::vector<fake_nic>{{"fake0"}});
    }
    options.transport = GetParam().transport;
    options.gpu_ipc = GetParam().has_ipc;
    options.staging_budget = 256 << 10;
    trainer = start_node(options);
    generator = start_node(options);
  }

  /// What a generator must make of a trainer's F32 matrix.
  static std::string wanted(uint64_t seed, dtype type, bool is_transposed = false) {
    auto source = filled_to_fit(must(view::allocate(dtype::f32, {side, side})), seed, type);
    auto result = must(view::allocate(type, {side, side}));
    must(convert(is_transposed ? must(source.transpose(0, 1)) : source, result));
    return bytes_of(result);
  }

  scoped_variable traits{"FAKE_CUDA", GetParam().machine};
  std::optional<fake_verbs> nics;
  node_ptr trainer;
  node_ptr generator;
};

INSTANTIATE_TEST_SUITE_P(all, gpu_sync,
                         ::testing::Values(sync_case{"ipc", "shm"},
                                           sync_case{"shm_staged", "shm", "", false},
                                           sync_case{"tcp", "tcp"}, sync_case{"dma_buf", "verbs"},
                                           sync_case{"peermem", "verbs", "no_dma_buf,peermem"},
                                           sync_case{"verbs_staged", "verbs", "no_dma_buf"}),
                         ::testing::PrintToStringParamName());

view on_gpu(dtype type, const dims& shape) {
  return allocate(memory_kind::gpu, type, shape);
}

TEST_P(gpu_sync, quantising_at_the_shards_gives_the_bits_of_the_whole_tensor) {
  quantise_across_cuts(trainer, generator, on_gpu);
}

TEST_P(gpu_sync, deltas_follow_a_cast_and_another_sharding) {
  send_deltas(trainer, generator, on_gpu);
}

TEST_P(gpu_sync, a_commit_of_deltas_copies_on_the_gpu_and_needs_no_base) {
  const dims shape{200, 500};
  auto whole = random_weights(dtype::bf16, shape, 1);
  cut_trainers trainers{
      trainer, whole, {box::whole(shape)}, on_gpu, publish_mode::zero_copy, {.deltas = true}};
  auto live = on_gpu(dtype::bf16, shape);
  auto in = must(generator->make_subscriber(trainers.handles, {{"w", live}}));
  trainers.publish(whole, 1);
  must(in.pull().get());
  nudge(whole, 2);
  trainers.publish(whole, 2);
  must(in.stage().get());
  EXPECT_EQ(in.last_pull().patched_bytes, live.geometry.bytes());
  must(generator->convert(random_weights(dtype::bf16, shape, 3), live).get());
  must(in.commit().get());
  EXPECT_TRUE(bytes_of(live) == bytes_of(whole));
}

TEST_P(gpu_sync, versions_arrive_cast_transposed_and_across_kinds_of_memory) {
  using enum memory_kind;
  auto matrix = [](dtype type, memory_kind kind) { return make({side, side}, 999, type, kind); };
  for (auto mode : {publish_mode::zero_copy, publish_mode::snapshot}) {
    weights offered{{"plain", matrix(dtype::f32, gpu)},
                    {"cast", matrix(dtype::f32, gpu_mapped)},
                    {"turned", matrix(dtype::f32, gpu)},
                    {"to_host", matrix(dtype::f32, gpu)},
                    {"to_gpu", matrix(dtype::f32, ordinary)}};
    auto turned = matrix(dtype::f32, gpu);
    weights live{{"plain", matrix(dtype::f32, gpu_mapped)},
                 {"cast", matrix(dtype::bf16, gpu)},
                 {"turned", must(turned.transpose(0, 1))},
                 {"to_host", matrix(dtype::f16, ordinary)},
                 {"to_gpu", matrix(dtype::bf16, gpu)}};
    auto out = must(trainer->make_publisher(offered, mode));
    auto in = must(generator->make_subscriber({out.handle()}, live));
    auto holds = [&](int64_t version) {
      for (size_t i = 0; i < live.size(); ++i)
        EXPECT_TRUE(bytes_of(live[i].memory) ==
                    wanted(10 * version + i, live[i].memory.geometry.type, i == 2))
            << live[i].name << " of version " << version;
    };
    for (int64_t version = 1; version <= 3; ++version) {
      must(out.retract().get());
      for (size_t i = 0; i < offered.size(); ++i)
        filled_to_fit(offered[i].memory, 10 * version + i, live[i].memory.geometry.type);
      must(out.publish(version).get());
      if (version == 2) {
        must(in.stage().get(60s));
        holds(1);
      }
      EXPECT_EQ(must((version == 2 ? in.commit() : in.pull()).get(60s)), version);
      holds(version);
    }
  }
}

TEST_P(gpu_sync, a_stream_lands_on_the_device_that_it_names) {
  weights offered;
  for (int i = 0; i < 6; ++i)
    offered.push_back(
        {std::to_string(i), make({side, side / 4}, i, dtype::f32,
                                 i % 2 == 0 ? memory_kind::gpu : memory_kind::ordinary)});
  auto out = must(trainer->make_publisher(offered, publish_mode::zero_copy));
  must(out.publish(1).get());
  for (auto where : {device{device_kind::cuda, 0}, device{}}) {
    auto stream = must(generator->stream({out.handle()}, {.device = where}).get(60s));
    for (const auto& one : offered) {
      auto got = must(stream.next().get(60s)).value().memory;
      EXPECT_TRUE(got.device == where);
      EXPECT_TRUE(bytes_of(got) == bytes_of(one.memory)) << one.name;
    }
  }
  stream_options nothing{.parts = std::vector<tensor_part>{{"0", {{0, 0}, {0, 3}}}},
                         .device = {device_kind::cuda, 0}};
  auto empty = must(must(generator->stream({out.handle()}, nothing).get(60s)).next().get(60s));
  EXPECT_EQ(empty.value().memory.geometry.shape, (dims{0, 3}));
}

TEST_P(gpu_sync, a_snapshot_is_narrowed_on_the_gpu) {
  auto source = filled_to_fit(make({side, side}, 1, dtype::f32), 1, dtype::bf16);
  auto out = must(trainer->make_publisher(weights{{"w", source}}, publish_mode::snapshot,
                                          {.type = dtype::bf16}));
  must(out.publish(1).get());
  EXPECT_EQ(trainer->statistics().gpu.staging_bytes, 0);
  auto target = make({side, side}, 999, dtype::bf16);
  must(must(generator->make_subscriber({out.handle()}, {{"w", target}})).pull().get(60s));
  EXPECT_TRUE(bytes_of(target) == wanted(1, dtype::bf16));
}

TEST_P(gpu_sync, a_slow_fill_before_a_publish_is_what_the_reader_sees) {
  for (auto mode : {publish_mode::zero_copy, publish_mode::snapshot}) {
    auto [source, target, seen] = std::array{make({9000}, 1), make({9000}), make({9000})};
    auto out = must(trainer->make_publisher(weights{{"w", source}}, mode));
    auto in = must(generator->make_subscriber({out.handle()}, {{"w", target}}));
    must(out.publish(1).get());
    must(in.pull().get(60s));
    must(out.retract().get());

    settle();
    gated_stream optimizer;
    gated_stream decoding;
    optimizer.fill(source, 7);
    decoding.copy(target, seen);
    auto published = out.publish(2, {}, optimizer.get());
    auto pulled = in.pull(2, {}, decoding.get());
    EXPECT_FALSE(published.wait_for(100ms));
    EXPECT_EQ(must(out.status().get(20s)).latest, 1) << "its actor is not blocked";
    optimizer.open();
    must(published.get());
    EXPECT_FALSE(pulled.wait_for(100ms));
    decoding.open();
    must(pulled.get(60s));
    EXPECT_EQ(bytes_of(target), std::string(9000, 7));
    EXPECT_TRUE(bytes_of(seen) == bytes_for({9000}, 1)) << "the generator's own work came first";
  }
}

TEST_P(gpu_sync, there_is_no_handle_until_the_streams_work_is_done) {
  auto tensor = make({9000});
  auto other = make({10});
  must(trainer->expose(other).get());
  settle();
  gated_stream late;
  late.fill(tensor, 7);
  auto exposed = trainer->expose(tensor, {.stream = late.get()});
  EXPECT_TRUE(trainer->expose(other).get(20s)) << "the registration actor is not blocked";
  EXPECT_FALSE(exposed.done());
  late.open();
  auto target = make({9000});
  must(generator->read(must(exposed.get()).handle(), target).get());
  EXPECT_EQ(bytes_of(target), std::string(9000, 7));
}

TEST_P(gpu_sync, a_cast_that_overflows_fails_the_pull_or_the_snapshot) {
  using enum memory_kind;
  auto pair_of = [](memory_kind kind, dtype type, double value) {
    return weights{{"a", holding(allocate(kind, type, {side, side}), 1)},
                   {"w", holding(allocate(kind, type, {side, side}), value)}};
  };
  for (auto [here, there] : {std::pair{gpu, gpu}, {gpu, ordinary}, {ordinary, gpu}}) {
    auto offered = pair_of(here, dtype::bf16, 65536);
    auto narrow =
        must(trainer->make_publisher(offered, publish_mode::snapshot, {.type = dtype::f16}));
    EXPECT_TRUE(overflows(narrow.publish(1).get(), "w", 65536, dtype::f16));
    auto out = must(trainer->make_publisher(offered, publish_mode::zero_copy));
    must(out.publish(1).get());
    auto in = must(generator->make_subscriber({out.handle()}, pair_of(there, dtype::f16, 1)));
    EXPECT_TRUE(overflows(in.stage().get(60s), "w", 65536, dtype::f16));
    EXPECT_TRUE(overflows(in.pull().get(60s), "w", 65536, dtype::f16));
    EXPECT_FALSE(in.version());
    must(out.retract().get());
    holding(offered[1].memory, 65280);
    must(out.publish(2).get());
    EXPECT_EQ(must(in.pull().get(60s)), 2);
  }
}

TEST_F(gpu_double, whichever_call_fails_no_pull_succeeds_with_wrong_weights) {
  options.transport = "tcp";
  auto node = start_node(options);
  auto source = make({40, 40}, 1, dtype::f32);
  auto target = make({40, 40}, 999, dtype::bf16);
  auto wanted = make({40, 40}, 999, dtype::bf16, memory_kind::ordinary);
  int64_t nth = 0;
  for (bool has_failed = true; has_failed;) {
    must(convert(filled_to_fit(must(view::allocate(dtype::f32, {40, 40})), ++nth, dtype::bf16),
                 wanted));
    auto out = must(node->make_publisher(weights{{"w", filled_to_fit(source, nth, dtype::bf16)}},
                                         publish_mode::snapshot));
    auto in = must(node->make_subscriber({out.handle()}, {{"w", must(target.transpose(0, 1))}}));
    auto sync = [&](int64_t version) {
      return out.publish(version).get() && in.stage(version, 20s).get() && in.commit().get();
    };
    auto is_right = [&] { return bytes_of(target) == elements_of(must(wanted.transpose(0, 1))); };
    fail_call(nth);
    bool is_synced = sync(1);
    has_failed = fail_call(0);
    ASSERT_TRUE(is_synced ? is_right() : has_failed && !in.version()) << nth;
    ASSERT_TRUE(sync(2) && is_right()) << nth;
  }
  EXPECT_GT(nth, 15);
}

} // namespace
} // namespace shardwire::test
