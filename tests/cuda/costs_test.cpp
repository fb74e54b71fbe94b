// How many launches, driver calls and round trips some work takes.

#include "cuda/fixture.hpp"
#include "services/sync/transform_scenarios.hpp"
#include "shardwire/runtime/calls/attachments.hpp"
#include "shardwire/tensor/kernels/convert.hpp"
#include "shardwire/transport/device/device_context.hpp"

namespace shardwire::test {
namespace {

class gpu_costs : public gpu_double {
protected:
  static constexpr int64_t tensors = 1100; ///< More than one launch quantises.
  static constexpr int64_t few = 75;

  /// Until the kernels have loaded, plain copies take a call each.
  void SetUp() override {
    gpu_double::SetUp();
    if (!IsSkipped())
      must(warm_up_gpu(0).get());
  }

  /// The calls that some work makes, but for polling and changes of the current context.
  static int64_t calls_of(const std::function<void()>& work) {
    auto so_far = [] {
      int64_t sum = 0;
      for (const auto* name :
           {"cuLaunchKernel", "cuMemcpyAsync", "cuEventRecord", "cuPointerGetAttributes",
            "cuPointerGetAttribute", "cuMemGetAddressRange_v2", "cuMemAlloc_v2", "cuMemFree_v2",
            "cuIpcOpenMemHandle_v2", "cuMemHostRegister_v2"})
        sum += count(name);
      return sum;
    };
    auto before = so_far();
    work();
    return so_far() - before;
  }

  /// The matrices of a stack, as an allocator hands out many from one segment. They lie apart, so
  /// that no plan joins them.
  static weights each_of(const view& stack, const std::string& suffix = "") {
    weights all;
    auto layout = stack.geometry;
    dims shape{layout.shape[1] - 1, layout.shape[2]};
    for (int64_t i = 0; i < tensors; ++i)
      all.push_back({std::to_string(i) + suffix,
                     dense_at(stack, i * layout.bytes() / tensors, layout.type, shape)});
    return all;
  }

  static view on_gpu(const view& values, const node_ptr& node) {
    auto copy = allocate_classic(values.geometry.type, values.geometry.shape);
    must(node->convert(values, copy).get());
    return copy;
  }

  /// The same bytes as the host's cast gives.
  static bool holds(const view& live, const view& whole) {
    auto wanted = must(view::allocate(live.geometry.type, live.geometry.shape));
    auto found = must(view::allocate(live.geometry.type, live.geometry.shape));
    must(convert(whole, wanted));
    bytes_of(live).copy(found.data<char>(), std::string::npos);
    auto rows = live.geometry.shape[1] - 1;
    return elements_of(must(found.slice(1, 0, rows))) ==
           elements_of(must(wanted.slice(1, 0, rows)));
  }

  const dims shape{tensors, 5, 64};
};

TEST_F(gpu_costs, a_publish_and_a_pull_make_few_calls_however_many_tensors_there_are) {
  for (const auto* transport : {"shm", "tcp"})
    for (auto [mode, type] :
         {std::pair{publish_mode::zero_copy, dtype::f32}, {publish_mode::snapshot, dtype::bf16}}) {
      auto [trainer, generator] = std::array{start_node(transport), start_node(transport)};
      auto whole = random_weights(dtype::f32, shape, 1);
      auto live = allocate_classic(type, shape);
      auto out = must(trainer->make_publisher(each_of(on_gpu(whole, trainer)), mode));
      auto in = must(generator->make_subscriber({out.handle()}, each_of(live)));
      for (int64_t version : {1, 2}) {
        EXPECT_LT(calls_of([&] { must(out.publish(version).get()); }), few) << transport;
        EXPECT_LT(calls_of([&] { must(in.pull().get()); }), few) << transport;
        must(out.retract().get());
      }
      EXPECT_TRUE(holds(live, whole));
    }
}

TEST_F(gpu_costs, more_strided_pieces_than_a_table_holds_take_two_launches) {
  constexpr int64_t pieces = 10'000;
  auto own = start("local");
  auto source = make({pieces, 3, 20}, 1);
  auto target = make({pieces, 3, 16});
  auto exposed = must(own->expose(source));
  std::vector<transfer_item> items;
  items.reserve(pieces);
  for (int64_t i = 0; i < pieces; ++i)
    items.push_back(
        {must(exposed.handle().block({i, 0, 4}, {1, 3, 16})), must(target.slice(0, i, i + 1))});
  auto launches = count("cuLaunchKernel");
  EXPECT_LT(calls_of([&] { must(own->read(items).get()); }), 10);
  EXPECT_EQ(count("cuLaunchKernel") - launches, 2);
  auto wanted = make({pieces, 3, 20}, 1, dtype::u8, memory_kind::ordinary);
  EXPECT_TRUE(bytes_of(target) == elements_of(must(wanted.slice(2, 4, 20))));
}

TEST_F(gpu_costs, quantising_many_tensors_takes_few_calls) {
  auto node = start_node("shm");
  auto whole = random_weights(dtype::f32, shape, 1);
  auto out = must(node->make_publisher(each_of(on_gpu(whole, node)), publish_mode::snapshot));
  auto stored = must(stored_tensors("w", {4, 64}, quant_format::fp8_block));
  auto live = each_of(allocate_classic(stored[0].type, shape));
  for (auto& one : each_of(allocate_classic(stored[1].type, {tensors, 2, 1}), "_scale_inv"))
    live.push_back(std::move(one));
  auto in = must(
      node->make_subscriber({out.handle()}, live, {.quantize = {{"*", quant_format::fp8_block}}}));
  must(out.publish(1).get());
  EXPECT_LT(calls_of([&] { must(in.pull().get()); }), 2 * few);
  for (size_t i = 0; const auto& one : each_of(whole))
    ASSERT_TRUE(bytes_of(live[i++].memory) ==
                bytes_of(quantised_slowly(one.memory, quant_format::fp8_block).front()))
        << one.name;
}

TEST_F(gpu_costs, deltas_are_found_and_applied_without_the_weights_crossing_the_bus) {
  auto [trainer, generator] = std::array{start_node("shm"), start_node("shm")};
  auto whole = random_weights(dtype::f32, shape, 1);
  auto source = on_gpu(whole, trainer);
  auto live = allocate_classic(dtype::bf16, shape);
  auto out =
      must(trainer->make_publisher(each_of(source), publish_mode::snapshot, {.deltas = true}));
  auto in = must(generator->make_subscriber({out.handle()}, each_of(live)));
  must(out.publish(1).get());
  must(in.pull().get());
  nudge(whole, 2);
  must(trainer->convert(whole, source).get());
  must(out.publish(2).get());
  auto crossed = count("bytes_to_or_from_the_host");
  EXPECT_LT(calls_of([&] { must(in.pull().get()); }), 2 * few);
  EXPECT_GT(in.last_pull().patched_bytes, live.geometry.bytes() / 2);
  EXPECT_LT(count("bytes_to_or_from_the_host") - crossed, live.geometry.bytes() / 10);
  EXPECT_TRUE(holds(live, whole));
}

TEST_F(gpu_costs, a_cast_into_a_gpu_is_packed_only_where_the_source_cannot_be_mapped) {
  // Runtimes of one process reach each other's memory only within a context.
  for (auto [has_ipc, target_gpu] : {std::pair{true, 0}, {false, 0}, {true, 1}}) {
    auto trainer = start_node("shm");
    auto generator = start_node(settings{.transport = "shm", .gpu_ipc = has_ipc});
    auto whole = random_weights(dtype::f32, shape, 1);
    auto live = allocate_classic(dtype::bf16, shape, target_gpu);
    auto out =
        must(trainer->make_publisher(each_of(on_gpu(whole, trainer)), publish_mode::snapshot));
    auto in = must(generator->make_subscriber({out.handle()}, each_of(live)));
    must(out.publish(1).get());
    must(in.pull().get());
    EXPECT_TRUE(holds(live, whole));
    auto report = in.last_pull();
    EXPECT_EQ(report.moved.useful_bytes, live.geometry.bytes() / 5 * 4);
    EXPECT_EQ(report.packed_bytes, has_ipc && target_gpu == 0 ? 0 : report.moved.useful_bytes);
    EXPECT_EQ(report.attempts, 1);
  }
}

TEST_F(gpu_costs, the_slots_of_a_staged_transfer_are_pinned_at_once) {
  options.staging_budget = 1 << 20;
  auto own = start("tcp");
  auto exposed = must(own->expose(make({1 << 20}, 1, dtype::u8, memory_kind::ordinary)));
  auto target = make({1 << 20});
  auto pins = count("cuMemHostRegister_v2");
  must(own->read(exposed.handle(), target).get());
  EXPECT_TRUE(bytes_of(target) == bytes_for({1 << 20}, 1));
  EXPECT_EQ(count("cuMemHostRegister_v2") - pins, 1);
}

TEST_F(gpu_costs, a_new_allocation_does_not_have_the_driver_asked_about_all_others) {
  constexpr int64_t allocations = 100;
  auto own = start("shm");
  std::vector<view> memory;
  memory.reserve(allocations);
  for (int64_t i = 0; i < allocations; ++i)
    memory.push_back(allocate_classic(dtype::u8, {100}));
  auto expose_each = [&] {
    for (const auto& one : memory)
      must(own->expose(one)).drop();
  };
  EXPECT_LT(calls_of(expose_each), 25 * allocations);
  EXPECT_EQ(own->statistics().registered_bytes, 100 * allocations);
  memory.resize(1);
  settle();
  for (int64_t i = 0; i < allocations; ++i)
    expose_each();
  EXPECT_EQ(own->statistics().registered_bytes, 100) << "those that were freed are still noticed";
}

TEST_F(gpu_costs, messages_reuse_their_blocks_and_land_in_one_allocation) {
  auto node = start_node("shm");
  auto service = must(attachment_service::open(*node, false));
  std::vector<std::pair<view, gpu_stream>> sent;
  sent.reserve(10);
  for (int i = 0; i < 10; ++i)
    sent.emplace_back(make({100 + i}), gpu_stream{});
  std::vector<message> received;
  for (int round = 0; round < 5; ++round) {
    for (size_t i = 0; i < sent.size(); ++i)
      filled(sent[i].first, round + i);
    ASSERT_TRUE(eventually([&] { return node->statistics().quarantined_buffers == 0; }));
    settle();
    auto allocations = count("cuMemAlloc_v2");
    auto packed = must(service->pack(sent, false));
    auto value = json::object();
    packed.attach_to(value);
    received.push_back(must(service->unpack(value).get()));
    EXPECT_EQ(count("cuMemAlloc_v2") - allocations, round == 0 ? 2 : 1);
  }
  for (size_t round = 0; round < received.size(); ++round)
    for (int i = 0; i < 10; ++i)
      EXPECT_TRUE(bytes_of(received[round].tensors.at(i)) == bytes_for({100 + i}, round + i));
}

TEST_F(gpu_costs, many_chunks_and_many_buffers_are_exported_before_the_first_is_imported) {
  for (auto [buffers, chunks] : {std::pair{1, 40}, {6, 1}}) {
    auto own = start("shm");
    agent owner{options};
    dims size{(chunks - 1) * mapped_range::chunk + 100};
    std::vector<transfer_item> items;
    items.reserve(buffers);
    for (int i = 0; i < buffers; ++i)
      items.push_back({owner.expose(memory_kind::gpu_mapped, dtype::u8, size, i), make(size)});
    must(own->read(owner.expose(memory_kind::gpu, dtype::u8, {1}, 1), make({1})).get());
    settle();
    auto descriptors = open_descriptors();
    auto held = hold_calls("cuMemImport");
    auto read = own->read(items);
    EXPECT_TRUE(eventually([&] { return open_descriptors() >= descriptors + 6; }));
    held.reset();
    must(read.get());
    for (int i = 0; i < buffers; ++i)
      EXPECT_TRUE(bytes_of(items[i].local) == bytes_for(size, i));
  }
}

} // namespace
} // namespace shardwire::test
