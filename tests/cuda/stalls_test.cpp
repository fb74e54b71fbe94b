// What must go on while the driver or a GPU is busy, and on which GPU a user's code runs.

#include "cuda/fixture.hpp"
#include "services/sync/start_node.hpp"
#include "transport/fake_verbs/fake_verbs.hpp"

namespace shardwire::test {
namespace {

/// One in which no kernel has been loaded yet.
cuda::context new_context(int gpu) {
  must(cuda::primary_context(gpu));
  CUcontext made = nullptr;
  driver_function<CUresult(CUcontext*, unsigned, CUdevice)>("cuCtxCreate_v2")(&made, 0, gpu);
  CU(cuCtxPopCurrent, &made);
  return made;
}

view vector_in(cuda::context home, dtype type) {
  return must(cuda::allocate(home, 800)).with(geometry::dense(type, {100}));
}

TEST_F(gpu_double, a_free_that_waits_for_one_gpu_holds_up_no_load_and_no_free_on_another) {
  auto own = start("local");
  auto* fresh = new_context(1);
  auto [from, to] = std::pair{vector_in(fresh, dtype::bf16), vector_in(fresh, dtype::f32)};
  auto freed = make({100});
  settle();
  gated_stream busy;
  auto frees = count("cuMemFree_v2");
  freed = {};
  ASSERT_TRUE(eventually([&] { return count("cuMemFree_v2") > frees; }));
  EXPECT_TRUE(own->convert(from, to).get(10s));
  from = {};
  EXPECT_TRUE(eventually([&] { return count("cuMemFree_v2") == frees + 2; }));
}

TEST_F(gpu_double, kernels_load_as_soon_as_a_publisher_or_subscriber_is_made) {
  auto node = start_node(options);
  settle();
  auto loads = count("cuModuleLoadData");
  auto out = must(node->make_publisher(weights{{"w", vector_in(new_context(0), dtype::f32)}},
                                       publish_mode::snapshot));
  EXPECT_TRUE(eventually([&] { return count("cuModuleLoadData") == loads + 1; }));
  auto in =
      must(node->make_subscriber({out.handle()}, {{"w", vector_in(new_context(0), dtype::f32)}}));
  EXPECT_TRUE(eventually([&] { return count("cuModuleLoadData") == loads + 2; }));
}

TEST_F(gpu_double, host_reads_go_on_while_every_call_of_the_driver_waits) {
  fake_verbs nics{{{"fake0"}}};
  for (const auto* transport : {"shm", "tcp", "verbs"}) {
    auto [own, peer] = std::array{start(transport), start(transport)};
    auto on_gpu = must(peer->expose(make({5000}, 1), {access_rights::read_write}));
    auto word = must(peer->expose(make({}, 1, dtype::u64), {access_rights::read_write}));
    auto on_host = must(peer->expose(make({5000}, 2, dtype::u8, memory_kind::ordinary)));
    auto [target, source] = std::array{make({5000}), make({5000}, 1)};
    must(own->read(on_gpu.handle(), target).get());
    promise<void> ready;
    auto read = own->read(on_gpu.handle(), target, {.ready = ready.get_future()});
    auto written =
        own->write(on_gpu.handle(), source, {.ready = ready.get_future(), .notification = 1});
    auto held = hold_calls("cu");
    ready.set({});
    auto added = own->fetch_add(word.handle(), 1);
    EXPECT_FALSE(added.wait_for(200ms));
    auto landing = make({5000}, 999, dtype::u8, memory_kind::ordinary);
    auto plain = own->read(on_host.handle(), landing);
    EXPECT_TRUE(plain.wait_for(5s)) << transport;
    held.reset();
    EXPECT_TRUE(plain.get() && read.get() && written.get() && added.get());
    EXPECT_TRUE(bytes_of(landing) == bytes_for({5000}, 2));
  }
}

TEST_F(gpu_double, a_call_on_an_event_loop_is_counted) {
  auto before = count("on_a_loop");
  auto loop = must(event_loop::start());
  loop->run_and_wait([] { must(gpu_count()); });
  loop->stop();
  EXPECT_EQ(count("on_a_loop"), before + 1);
  SetUp(); // So that this call is not held against the test.
}

TEST_F(gpu_double, a_hook_runs_on_its_weights_gpu_and_the_pull_waits_for_its_work) {
  auto node = start_node(options);
  auto live = allocate_classic(dtype::u8, {100}, 1);
  auto out = must(node->make_publisher(weights{{"w", make({100}, 1)}}, publish_mode::snapshot));
  must(out.publish(1).get());
  auto gate = must(cuda::pin_now(must(cuda::primary_context(1)), sizeof(uint32_t)));
  promise<CUdevice> seen;
  subscriber_options how;
  how.hook = [&](int64_t) -> expected<void> {
    CUcontext current = nullptr;
    CUdevice device = 0; // As the CUDA runtime takes it on a thread with no context.
    CU(cuCtxGetCurrent, &current);
    if (current != nullptr) {
      CU(cuCtxGetDevice, &device);
      CU(cuStreamWaitValue32, nullptr, cuda::to_pointer(gate.on_device), 1, 0);
      CU(cuMemsetD8Async, cuda::to_pointer(live.base), 7, 100, nullptr);
    }
    seen.set(device);
    return {};
  };
  auto in = must(node->make_subscriber({out.handle()}, {{"w", live}}, how));
  auto pulled = in.pull();
  EXPECT_EQ(must(seen.get_future().get(30s)), 1);
  EXPECT_FALSE(pulled.wait_for(100ms));
  std::atomic_ref{*gate.host.data<uint32_t>()} = 1;
  must(pulled.get());
  EXPECT_EQ(bytes_of(live), std::string(100, 7));
}

} // namespace
} // namespace shardwire::test
