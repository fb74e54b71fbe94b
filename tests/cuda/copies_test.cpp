// Kernels, contexts and streams.

#include "cuda/fixture.hpp"
#include "shardwire/tensor/kernels/convert.hpp"
#include "support/overflows.hpp"

namespace shardwire::test {
namespace {

constexpr auto host = memory_kind::ordinary;

view on_host(const view& tensor) {
  auto copy = allocate(host, tensor.geometry.type, tensor.geometry.shape);
  bytes_of(tensor).copy(copy.data<char>(), std::string::npos);
  return copy;
}

TEST_F(gpu, strided_copies_and_casts_equal_the_hosts) {
  options.staging_budget = 128 << 10;
  auto own = start("local");
  auto random = seeded_random();
  std::vector<dtype> floats{dtype::f16, dtype::bf16, dtype::f32, dtype::f64};
  for (int round = 0; round < 150; ++round) {
    auto any = all_dtypes()[pick(random, 0, std::ssize(all_dtypes()) - 1)].type;
    auto from = round % 2 == 0 ? any : floats[pick(random, 0, 3)];
    auto to = round % 2 == 0 ? any : floats[pick(random, 0, 3)];
    dims shape{pick(random, 1, 20), pick(random, 1, 20), pick(random, 1, 32)};
    auto source = make({32, 32, 32}, round, from, round % 3 == 1 ? host : memory_kind::gpu);
    filled_to_fit(source, round, to);
    if (from != to && (from == dtype::f64 || to == dtype::f64)) {
      // What becomes of a NaN's payload there is up to the processor.
      auto finite = make({32, 32, 32}, round, from, host);
      for (int64_t i = size_of(from) - 1; i < finite.geometry.bytes(); i += size_of(from))
        finite.data<uint8_t>()[i] &= 0xBF;
      must(own->convert(finite, source).get());
    }
    auto target = make({32, 32, 32}, 999, to, round % 3 == 2 ? host : memory_kind::gpu);
    auto wanted = on_host(target);
    auto there = random_slice(random, source.geometry, shape);
    auto here = random_slice(random, must(target.geometry.transpose(round % 5 % 3, 2)), shape);
    must(own->convert(source.with(there), target.with(here)).get());
    must(convert(on_host(source).with(there), wanted.with(here)));
    ASSERT_TRUE(bytes_of(target) == bytes_of(wanted))
        << "round " << round << ", " << to_string(from) << " to " << to_string(to);
  }
}

TEST_F(gpu, rows_with_aligned_starts_and_odd_ends_are_copied_and_cast_exactly) {
  auto own = start("local");
  std::vector<dtype> types{dtype::f16, dtype::bf16, dtype::f32};
  for (auto from : types)
    for (auto to : types)
      for (dims part : {dims{3, 1}, {3, 7}, {300, 9}, {2, 2055}, {9, 8192}, {2, 70'001}}) {
        dims shape{part[0], (part[1] + 15) / 8 * 8};
        auto source = filled_to_fit(make(shape, 1, from), 1, to);
        auto target = make(shape, 2, to);
        auto wanted = on_host(target);
        auto rows = [&](const view& whole) { return must(whole.slice(1, 0, part[1])); };
        must(own->convert(rows(source), rows(target)).get());
        must(convert(rows(on_host(source)), rows(wanted)));
        ASSERT_TRUE(bytes_of(target) == bytes_of(wanted))
            << to_string(from) << " to " << to_string(to) << ", " << to_string(part);
      }
}

TEST_F(gpu, every_16_bit_number_widens_and_narrows_as_on_the_host) {
  auto own = start("local");
  for (auto [from, to] : {std::pair{dtype::f16, dtype::bf16}, {dtype::bf16, dtype::f16}}) {
    auto all = allocate(host, from, {1 << 16});
    std::iota(all.data<uint16_t>(), all.data<uint16_t>() + (1 << 16), 0);
    auto wanted = allocate(host, to, {1 << 16});
    auto target = make({1 << 16}, 1, to);
    EXPECT_EQ(convert(all, wanted).has_value(), to == dtype::bf16);
    EXPECT_EQ(own->convert(all, target).get().has_value(), to == dtype::bf16);
    EXPECT_TRUE(bytes_of(target) == bytes_of(wanted));
  }
}

TEST_F(gpu, a_cast_that_overflows_is_refused_and_no_other_with_it) {
  using enum memory_kind;
  auto own = start("local");
  for (auto [from, to, too_large, largest] : narrowings)
    for (auto [here, there] : {std::pair{gpu, gpu}, {gpu, ordinary}, {ordinary, gpu}}) {
      auto cast = [&](double value) {
        return own->convert(holding(allocate(here, from, {999}), value),
                            allocate(there, to, {999}));
      };
      auto [refused, passed] = std::pair{cast(-too_large), cast(largest)};
      EXPECT_TRUE(overflows(refused.get(), "", -too_large, to));
      EXPECT_TRUE(passed.get());
    }
}

TEST_F(gpu, many_casts_at_once_each_get_their_own_result) {
  auto own = start("local");
  auto [fitting, too_large] =
      std::pair{holding(make({8}, 1, dtype::f32), 1), holding(make({8}, 1, dtype::f32), 1e5)};
  auto targets = make({1500, 8}, 1, dtype::f16);
  std::vector<future<void>> casts;
  casts.reserve(1500);
  for (int64_t i = 0; i < 1500; ++i)
    casts.push_back(own->convert(i % 7 == 0 ? too_large : fitting,
                                 targets.with({dtype::f16, {8}, {1}, 8 * i})));
  for (size_t i = 0; i < casts.size(); ++i)
    EXPECT_EQ(casts[i].get().has_value(), i % 7 != 0) << i;
}

TEST_F(gpu, a_copy_of_several_batches_arrives_whole) {
  auto own = start("local");
  dims shape{(256 << 20) + 4097};
  auto source = make(shape, 1);
  auto target = allocate_classic(dtype::u8, shape);
  must(own->convert(source, target).get());
  EXPECT_TRUE(bytes_of(target) == bytes_of(source));
}

TEST_F(gpu, views_that_are_not_where_they_claim_are_refused) {
  auto own = start("local");
  auto real = make({100});
  auto claimed = make({100}, 1, dtype::u8, host);
  claimed.device = real.device;
  auto elsewhere = real;
  elsewhere.device.index = 7;
  auto misaligned = real.with(geometry::dense(dtype::f32, {4}));
  ++misaligned.base;
  auto exposed = must(own->expose(make({100})));
  constexpr auto bad = errc::invalid_argument;
  EXPECT_TRUE(fails_with(own->expose(claimed), bad, "not in a GPU's memory"));
  EXPECT_TRUE(fails_with(own->read(exposed.handle(), claimed).get(), bad, "not in a GPU's memory"));
  EXPECT_TRUE(fails_with(own->expose(elsewhere), bad, "on GPU 0, not 7"));
  EXPECT_TRUE(fails_with(own->expose(real.with(geometry::dense(dtype::u8, {1LL << 36}))), bad));
  EXPECT_TRUE(fails_with(own->convert(misaligned, make({4}, 1, dtype::f16)).get(), bad, "aligned"));
  EXPECT_TRUE(fails_with(convert(real, real), errc::unavailable, "runtime.convert"));
  EXPECT_TRUE(fails_with(allocate_on_gpu(99, dtype::u8, {1}), bad, "no GPU 99"));
  EXPECT_TRUE(fails_with(allocate_on_gpu(0, dtype::u8, {1LL << 46}), errc::limit));
}

TEST_F(gpu, work_goes_to_the_memorys_context_and_the_callers_stays_current) {
  auto own = start("shm");
  auto primary = make({50, 50}, 1);
  CUcontext mine = nullptr;
  ASSERT_EQ(
      driver_function<CUresult(CUcontext*, unsigned, CUdevice)>("cuCtxCreate_v2")(&mine, 0, 0),
      CUDA_SUCCESS);
  auto target = must(cuda::allocate(mine, 2500)).with(primary.geometry);
  auto exposed = must(own->expose(primary));
  must(own->read(must(exposed.handle().transpose(0, 1)), must(target.transpose(0, 1))).get());
  EXPECT_TRUE(bytes_of(target) == bytes_of(primary));
  must(own->convert(must(primary.transpose(0, 1)), target).get());
  EXPECT_TRUE(bytes_of(target) == elements_of(must(on_host(primary).transpose(0, 1))));
  CUcontext current = nullptr;
  CU(cuCtxPopCurrent, &current);
  EXPECT_EQ(current, mine);
  CU(cuCtxGetCurrent, &current);
  EXPECT_EQ(current, nullptr);
}

TEST_F(gpu, transfers_wait_for_their_stream_and_for_no_other) {
  for (const auto* transport : {"shm", "tcp"}) {
    auto own = start(transport);
    agent owner{options};
    auto remote = owner.expose(memory_kind::gpu, dtype::u8, {5000}, 1, access_rights::read_write);
    auto other = owner.expose(memory_kind::gpu, dtype::u8, {5000}, 2);
    auto [source, target, spare] = std::array{make({5000}), make({5000}), make({5000})};
    must(own->read(other, spare).get()); // Setting up may wait for the whole GPU.
    must(own->write(remote, source).get());

    settle();
    gated_stream late;
    late.fill(source, 7);
    late.fill(target, 8);
    auto writing = own->write(remote, source, {.stream = late.get()});
    auto reading = own->read(other, target, {.stream = late.get()});
    must(own->read(other, spare).get(20s));
    EXPECT_TRUE(
        fails_with(own->read(other, spare, {50ms, {}, {}, late.get()}).get(), errc::deadline));
    EXPECT_FALSE(writing.done() || reading.done());
    late.open();
    must(writing.get());
    must(reading.get());
    EXPECT_EQ(owner.content(remote), std::string(5000, 7));
    EXPECT_TRUE(bytes_of(target) == bytes_for({5000}, 2));
  }
}

TEST_F(gpu, with_no_stream_named_it_is_the_default_one) {
  auto own = start("local");
  auto source = make({5000});
  auto target = make({5000});
  must(own->convert(source, target).get());
  settle();
  gated_stream late{true};
  late.fill(source, 7);
  auto copied = own->convert(source, target);
  EXPECT_FALSE(copied.wait_for(50ms));
  late.open();
  must(copied.get());
  EXPECT_EQ(bytes_of(target), std::string(5000, 7));
}

TEST_F(gpu, the_end_of_the_engine_fails_a_conversion_that_waits) {
  auto own = start("local");
  auto source = make({5000}, 1);
  auto target = make({5000}, 2);
  must(own->convert(make({1}), make({1})).get());
  settle();
  std::optional<gated_stream> late{std::in_place};
  auto copied = own->convert(source, target, late->get());
  own.reset();
  ASSERT_TRUE(copied.done());
  EXPECT_TRUE(fails_with(copied.get(), errc::cancelled));
  late.reset();
  EXPECT_TRUE(bytes_of(target) == bytes_for({5000}, 2));
}

TEST_F(gpu_double, loading_kernels_or_freeing_on_a_busy_gpu_holds_up_nothing_else) {
  auto own = start("local");
  auto exposed = must(own->expose(make({100}, 1)));
  auto target = make({100});
  CUcontext fresh = nullptr;
  driver_function<CUresult(CUcontext*, unsigned, CUdevice)>("cuCtxCreate_v2")(&fresh, 0, 0);
  CU(cuCtxPopCurrent, &fresh);
  auto matrix = [&] {
    return must(cuda::allocate(fresh, 100)).with(geometry::dense(dtype::u8, {10, 10}));
  };
  auto [from, to] = std::pair{matrix(), matrix()};
  auto freed_by_its_owner = target;
  freed_by_its_owner.owner = {target.base, [](void*) {
                                cuda::entered in{must(cuda::primary_context(0))};
                                CUdeviceptr other = 0;
                                CU(cuMemAlloc, &other, 1);
                                CU(cuMemFree, other);
                              }};
  settle();
  gated_stream busy;
  auto needs_a_kernel = own->convert(must(from.transpose(0, 1)), to);
  EXPECT_FALSE(needs_a_kernel.wait_for(50ms));
  promise<void> ready;
  auto reading = own->read(exposed.handle(), std::exchange(freed_by_its_owner, {}),
                           {.ready = ready.get_future()});
  ready.set({});
  EXPECT_TRUE(reading.wait_for(10s));
  needs_a_kernel.cancel();
  EXPECT_TRUE(needs_a_kernel.wait_for(10s));
}

TEST_F(gpu_double, an_atomic_that_a_drop_overtakes_does_not_succeed) {
  auto own = start("local");
  CUcontext fresh = nullptr;
  driver_function<CUresult(CUcontext*, unsigned, CUdevice)>("cuCtxCreate_v2")(&fresh, 0, 0);
  CU(cuCtxPopCurrent, &fresh);
  auto word = must(cuda::allocate(fresh, 8)).with(geometry::dense(dtype::u64, {}));
  settle();
  gated_stream busy; // It keeps that context's kernels from loading.
  auto exposed = must(own->expose(word, {access_rights::read_write}));
  auto added = own->fetch_add(exposed.handle(), 1);
  EXPECT_FALSE(added.wait_for(500ms));
  exposed.drop();
  busy.open();
  EXPECT_FALSE(added.get());
}

TEST_F(gpu_double, a_stream_that_captures_a_graph_is_refused) {
  auto own = start("local");
  auto tensor = make({10});
  scoped_variable traits{"FAKE_CUDA", "capturing"};
  EXPECT_TRUE(fails_with(own->expose(tensor), errc::invalid_argument, "capturing a graph"));
}

TEST(gpu_bar1, is_the_second_region_of_memory_whatever_the_width_of_the_first) {
  auto size_in = [](const std::string& lines) {
    std::istringstream resource{lines};
    return cuda::bar1_bytes_in(resource);
  };
  const std::string narrow = "0x00000000fa000000 0x00000000faffffff 0x0000000000040200\n";
  const std::string wide = "0x0000206002000000 0x0000206002ffffff 0x000000000014220c\n";
  const std::string window = "0x0000202000000000 0x0000203fffffffff 0x000000000014220c\n";
  const std::string none = "0x0000000000000000 0x0000000000000000 0x0000000000000000\n";
  EXPECT_EQ(size_in(narrow + window + none + wide + none + none), int64_t{128} << 30);
  EXPECT_EQ(size_in(wide + none + window + none + wide + none), int64_t{128} << 30);
  EXPECT_EQ(size_in(wide + none + none + none + none + none + narrow), 0) << "that is its ROM";
  EXPECT_EQ(size_in(""), 0);
}

TEST_F(gpu_double, its_addresses_fault_on_the_cpu) {
  auto tensor = make({10});
  int ends[2];
  ASSERT_EQ(::pipe(ends), 0);
  unique_fd in{ends[0]};
  unique_fd out{ends[1]};
  EXPECT_EQ(::write(out.get(), tensor.data(), 1), -1);
  EXPECT_EQ(errno, EFAULT);
}

} // namespace
} // namespace shardwire::test
