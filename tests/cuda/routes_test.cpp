// Which way GPU memory goes, what is kept between transfers, and what happens when a call fails.

#include <sys/wait.h>

#include <csignal>

#include "cuda/fixture.hpp"
#include "transport/fake_verbs/fake_verbs.hpp"

namespace shardwire::test {
namespace {

using route_bytes = std::map<std::string, int64_t>;

constexpr auto chunk = mapped_range::chunk;

gpu_counters routes_of(const std::unique_ptr<engine>& own) {
  return own->statistics().gpu;
}

bool says(const gpu_counters& figures, const std::string& route, const std::string& words) {
  return figures.why_not.contains(route) &&
         figures.why_not.at(route).find(words) != std::string::npos;
}

TEST_F(gpu, every_pair_of_memories_moves_both_ways_by_its_route) {
  using enum memory_kind;
  constexpr int64_t size = 3 << 20;
  for (const auto& [transport, there, here, routes] :
       std::vector<std::tuple<std::string, memory_kind, memory_kind, route_bytes>>{
           {"shm", gpu, gpu_mapped, {{"ipc", size}}},
           {"shm", gpu_mapped, gpu_private, {{"ipc", size}}},
           {"shm", gpu_private, gpu, {{"staging", 2 * size}}},
           {"shm", gpu, ordinary, {{"staging", size}}},
           {"shm", shareable, gpu, {{"staging", size}}},
           {"tcp", gpu_mapped, shareable, {{"staging", size}}},
           {"tcp", ordinary, gpu, {{"staging", size}}}}) {
    auto own = start(transport);
    agent owner{options};
    auto remote = owner.expose(there, dtype::u8, {size}, 1, access_rights::read_write);
    auto local = make({size}, 2, dtype::u8, here);
    EXPECT_EQ(must(own->read(remote, local).get()).bytes_by_transport,
              (route_bytes{{transport, size}}));
    EXPECT_TRUE(bytes_of(local) == bytes_for({size}, 1));
    EXPECT_EQ(routes_of(own).bytes_by_route, routes);
    EXPECT_EQ(says(routes_of(own), "ipc", "cannot be exported"), there == gpu_private);
    must(own->write(remote, filled(local, 3)).get());
    EXPECT_TRUE(owner.content(remote) == bytes_for({size}, 3));
  }
}

TEST_F(gpu, one_batch_takes_each_piece_by_its_own_route) {
  auto own = start("auto");
  agent owner{options};
  std::vector<transfer_item> items;
  items.reserve(25);
  for (int i = 0; i < 25; ++i)
    items.push_back({owner.expose(memory_kind(i % 5), dtype::u8, {3000}, i),
                     make({3000}, 999, dtype::u8, memory_kind(i / 5))});
  EXPECT_EQ(must(own->read(items).get()).wire_bytes, 25 * 3000);
  for (int i = 0; i < 25; ++i)
    EXPECT_TRUE(bytes_of(items[i].local) == bytes_for({3000}, i)) << i;
  EXPECT_EQ(routes_of(own).bytes_by_route["ipc"], 6 * 3000);
}

TEST_F(gpu, staging_stays_within_its_budget_in_both_directions_at_once) {
  options.staging_budget = 256 << 10;
  std::array engines{start("tcp"), start("tcp")};
  dims shape{500, 3000};
  std::array exposed{must(engines[0]->expose(make(shape, 0))),
                     must(engines[1]->expose(make(shape, 1)))};
  std::vector<view> targets;
  std::vector<future<transfer_report>> pending;
  pending.reserve(12);
  for (int i = 0; i < 12; ++i)
    pending.push_back(
        engines[i % 2]->read(exposed[1 - i % 2].handle(), targets.emplace_back(make(shape))));
  for (int i = 0; i < 12; ++i) {
    must(pending[i].get(120s));
    EXPECT_TRUE(bytes_of(targets[i]) == bytes_for(shape, 1 - i % 2));
  }
  EXPECT_GT(routes_of(engines[0]).staging_bytes, 0);
  EXPECT_LE(routes_of(engines[0]).staging_bytes, options.staging_budget);
}

TEST_F(gpu, a_frozen_borrower_loses_its_slots_to_one_that_waits) {
  options.staging_budget = 8 << 10; // One slot to lend.
  options.frozen_after = 300ms;
  auto own = start("tcp");
  auto sink = must(own->expose(make({1 << 20}), {access_rights::read_write}));
  auto small = must(own->expose(make({100}, 1)));
  agent frozen{options};
  frozen.start_writing(sink.handle(), 1, 1000);
  ASSERT_TRUE(eventually([&] { return frozen.counter("bytes_moved") > 0; }));
  frozen.freeze();
  EXPECT_TRUE(must(agent{options}.read(small.handle())).bytes == bytes_for({100}, 1));
}

TEST_F(gpu, a_chunk_that_was_mapped_anew_is_not_read_through_an_old_import) {
  auto own = start("shm");
  agent reader{options};
  auto range = std::make_shared<mapped_range>(2);
  range->map(0);
  range->map(1);
  auto spanning = filled(range->tensor(chunk - 100, dtype::u8, {200}), 1);
  std::weak_ptr<void> watched = spanning.owner;
  auto wide = must(own->expose(std::exchange(spanning, {})));
  auto anchor = must(own->expose(filled(range->tensor(0, dtype::u8, {100}), 2)));
  for (const auto& one : {wide, anchor})
    must(reader.read(one.handle(), memory_kind::gpu));
  wide.drop();
  ASSERT_TRUE(eventually([&] { return watched.expired(); }));
  range->map(1);
  auto fresh = must(own->expose(filled(range->tensor(chunk, dtype::u8, {100}), 3)));
  EXPECT_EQ(must(reader.read(fresh.handle(), memory_kind::gpu)).bytes, bytes_for({100}, 3));
}

TEST_F(gpu, memory_stays_until_a_frozen_reader_has_closed_it) {
  auto own = start("shm");
  agent reader{options};
  auto memory = make({100}, 1);
  std::weak_ptr<void> watched = memory.owner;
  auto exposed = must(own->expose(std::exchange(memory, {})));
  must(reader.read(exposed.handle(), memory_kind::gpu));
  reader.freeze();
  exposed.drop();
  std::this_thread::sleep_for(100ms);
  EXPECT_FALSE(watched.expired());
  reader.resume();
  EXPECT_TRUE(eventually([&] { return watched.expired(); }));
}

TEST_F(gpu, a_killed_writers_copies_end_before_the_memory_is_given_back) {
  constexpr int64_t size = 16 << 20;
  options.frozen_after = 2s; // The wait where the kernel does not tell of a process's exit.
  auto own = start("shm");
  auto memory = make({size});
  scoped_variable traits{"FAKE_CUDA", "lingers"};
  for (int round = 0; round < (is_gpu_double() ? 2 : 40); ++round) {
    promise<void> reused;
    auto lent = memory;
    lent.owner = {memory.base, [memory, reused](void*) {
                    cuda::entered in{must(cuda::context_of(memory))};
                    CU(cuMemsetD8Async, cuda::to_pointer(memory.base), 7, size, nullptr);
                    reused.set({});
                  }};
    auto exposed = must(own->expose(std::exchange(lent, {}), {access_rights::read_write}));
    agent writer{options};
    writer.start_writing(exposed.handle(), 1, 50'000, memory_kind::gpu);
    ASSERT_TRUE(eventually([&] { return writer.counter("bytes_moved") > 0; }));
    std::jthread killer{[&] {
      if (siginfo_t ended{}; is_gpu_double() && ::kill(writer.pid(), SIGTERM) == 0)
        ::waitid(P_PID, writer.pid(), &ended, WEXITED | WNOWAIT);
      writer.kill();
    }};
    exposed.drop();
    must(reused.get_future().get(30s));
    killer.join();
    EXPECT_TRUE(bytes_of(memory) == std::string(size, 7)) << "round " << round;
  }
}

TEST_F(gpu, memory_is_given_back_when_a_writers_engine_ends_and_its_process_lives) {
  auto own = start("shm");
  agent owner{options};
  auto remote = owner.expose(memory_kind::gpu, dtype::u8, {5000}, 1, access_rights::read_write);
  must(own->write(remote, make({5000})).get());
  own.reset();
  owner.drop(remote);
  owner.free(remote);
  EXPECT_TRUE(eventually([&] { return owner.is_released(remote); }));
}

TEST_F(gpu, memory_is_given_back_when_a_readers_engine_ends_with_its_socket_full) {
  auto own = start("shm");
  agent owner{options};
  auto remote = owner.expose(memory_kind::gpu, dtype::u8, {5000}, 1);
  must(own->read(remote, make({5000})).get());
  std::vector<handle> others(1000); // A socket holds a few hundred requests for grants.
  for (auto& one : others)
    one = owner.expose(memory_kind::ordinary, dtype::u8, {8}, 1, access_rights::read_write);
  owner.freeze();
  std::vector<future<transfer_report>> writes;
  writes.reserve(others.size());
  for (const auto& one : others)
    writes.push_back(own->write(one, make({8}, 2, dtype::u8, memory_kind::ordinary)));
  ASSERT_FALSE(writes.back().get(500ms));
  own.reset();
  owner.resume();
  owner.drop(remote);
  owner.free(remote);
  EXPECT_TRUE(eventually([&] { return owner.is_released(remote); }));
}

TEST_F(gpu_double, chunks_with_fabric_handles_are_mapped_or_else_staged) {
  for (auto [machine, route] : {std::pair{"fabric", "ipc"}, {"fabric,no_imex", "staging"}}) {
    scoped_variable traits{"FAKE_CUDA", machine};
    auto own = start("shm");
    agent owner{options};
    auto target = make({5000});
    must(own->read(owner.expose(memory_kind::gpu_mapped, dtype::u8, {5000}, 1), target).get());
    EXPECT_TRUE(bytes_of(target) == bytes_for({5000}, 1));
    EXPECT_TRUE(routes_of(own).bytes_by_route.contains(route)) << machine;
  }
}

TEST_F(gpu_double, peermem_takes_an_expandable_segment_chunk_by_chunk) {
  struct one_segment final : segment_scanner {
    expected<std::vector<segment>> scan() override { return std::vector{whole}; }
    segment whole;
  };
  scoped_variable traits{"FAKE_CUDA", "peermem,no_dma_buf"};
  fake_verbs nics{{{"fake0"}}};
  auto own = start("verbs");
  auto source = make({chunk + 5000}, 1, dtype::u8, memory_kind::gpu_mapped);
  auto scanner = std::make_shared<one_segment>();
  scanner->whole = {must(cuda::allocation_at(source.base)).range.begin, 3 * chunk, source.device,
                    true};
  own->set_scanner(scanner);
  auto target = make({chunk + 5000}, 999, dtype::u8, memory_kind::ordinary);
  must(own->read(must(own->expose(source)).handle(), target).get());
  EXPECT_TRUE(bytes_of(target) == bytes_of(source));
  EXPECT_EQ(routes_of(own).bytes_by_route, (route_bytes{{"rdma", chunk + 5000}}));
}

TEST_F(gpu, an_allocation_is_registered_once_until_it_is_freed) {
  auto own = start("shm");
  auto use_both_halves = [&] {
    auto block = make({2, 5000});
    for (int64_t row : {0, 1})
      must(own->expose(must(block.slice(0, row, row + 1)))).drop();
  };
  use_both_halves();
  EXPECT_EQ(own->statistics().registrations, 1);
  use_both_halves();
  EXPECT_EQ(own->statistics().registrations, 2);
}

TEST_F(gpu_double, imports_are_kept_between_transfers_and_closed_on_revocation) {
  for (auto kind : {memory_kind::gpu, memory_kind::gpu_mapped}) {
    auto own = start("shm");
    agent owner{options};
    auto target = make({5 << 20});
    must(warm_up_gpu(0).get()); // The kernels' tables are a mapping too.
    settle();
    auto live = [] { return count("mappings") + count("handles") + count("events"); };
    auto opens = [] { return count("cuIpcOpenMemHandle_v2") + count("cuMemMap"); };
    auto before = live();
    auto descriptors = int64_t{0};
    for (int round = 0; round < 10; ++round) {
      auto remote = owner.expose(kind, dtype::u8, {5 << 20}, round);
      must(own->read(remote, target).get());
      auto warm = opens();
      must(own->read(remote, target).get());
      EXPECT_EQ(opens(), warm);
      EXPECT_GT(live(), before);
      EXPECT_TRUE(bytes_of(target) == bytes_for({5 << 20}, round));
      owner.drop(remote);
      owner.free(remote);
      ASSERT_TRUE(eventually([&] { return owner.is_released(remote); }));
      EXPECT_EQ(live(), before);
      descriptors = round == 0 ? open_descriptors() : descriptors;
    }
    EXPECT_EQ(open_descriptors(), descriptors);
    EXPECT_EQ(routes_of(own).staging_bytes, 0);
  }
}

TEST_F(gpu_double, another_gpu_is_mapped_only_where_it_can_be_reached) {
  for (auto kind : {memory_kind::gpu, memory_kind::gpu_mapped})
    for (std::string machine : {"", "no_peer_access", "gpu_ipc=false"}) {
      scoped_variable traits{"FAKE_CUDA", machine};
      options.gpu_ipc = machine != "gpu_ipc=false";
      auto own = start("shm");
      agent owner{options};
      auto target = allocate_classic(dtype::u8, {5000}, 1);
      must(own->read(owner.expose(kind, dtype::u8, {5000}, 1), target).get());
      EXPECT_TRUE(bytes_of(target) == bytes_for({5000}, 1));
      EXPECT_EQ(routes_of(own).bytes_by_route.contains("ipc"), machine.empty());
      EXPECT_EQ(routes_of(own).why_not.contains("ipc"), !machine.empty());
    }
}

TEST_F(gpu_double, a_nic_takes_dma_buf_then_peermem_and_else_staged_memory) {
  for (auto [machine, setting, route] : {std::tuple{"peermem", "auto", "dma-buf"},
                                         {"peermem,no_dma_buf", "auto", "peermem"},
                                         {"peermem", "peermem", "peermem"},
                                         {"no_dma_buf", "auto", ""},
                                         {"peermem", "off", ""}}) {
    scoped_variable traits{"FAKE_CUDA", machine};
    fake_verbs nics{{{"fake0"}}};
    options.gpu_direct = setting;
    auto own = start("verbs");
    auto flushes = count("cuFlushGPUDirectRDMAWrites");
    auto target = make({100'000});
    auto exposed = must(own->expose(make({100'000}, 1)));
    must(own->read(exposed.handle(), target).get());
    EXPECT_TRUE(bytes_of(target) == bytes_for({100'000}, 1));
    bool is_direct = *route != '\0';
    auto figures = routes_of(own);
    EXPECT_EQ(figures.registrations_by_route,
              (is_direct ? route_bytes{{route, 2}} : route_bytes{}));
    EXPECT_EQ(figures.bytes_by_route.contains("rdma"), is_direct);
    EXPECT_EQ(figures.why_not.empty(), route == std::string{"dma-buf"});
    EXPECT_EQ(count("cuFlushGPUDirectRDMAWrites") - flushes, is_direct ? 1 : 0);
  }
}

TEST_F(gpu_double, other_pages_at_an_old_address_are_registered_anew) {
  fake_verbs nics{{{"fake0"}}};
  auto own = start("verbs");
  auto range = std::make_shared<mapped_range>(1);
  auto target = make({5000}, 999, dtype::u8, memory_kind::ordinary);
  std::set<std::byte*> addresses;
  for (int round = 0; round < 6; ++round) {
    range->map(0);
    settle();
    auto tensor = round % 2 == 0 ? make({5000}) : range->tensor(0, dtype::u8, {5000});
    addresses.insert(tensor.base);
    must(own->read(must(own->expose(filled(tensor, round))).handle(), target).get());
    EXPECT_TRUE(bytes_of(target) == bytes_for({5000}, round)) << round;
  }
  EXPECT_EQ(addresses.size(), 2);
  EXPECT_EQ(routes_of(own).registrations_by_route["dma-buf"], 6);
}

TEST_F(gpu_double, a_nic_soon_lets_go_of_an_allocation_that_was_freed) {
  fake_verbs nics{{{"fake0"}}};
  auto own = start("verbs");
  auto tensor = make({5000});
  must(own->expose(tensor)).drop();
  EXPECT_EQ(own->statistics().idle_registered_bytes, 5000);
  tensor = {};
  EXPECT_TRUE(eventually([&] { return own->statistics().registered_bytes == 0; }));
}

TEST_F(gpu_double, a_full_window_evicts_what_is_idle_and_then_stages) {
  fake_verbs nics{{{"fake0"}}};
  options.gpu_window = 3 << 20;
  auto own = start("verbs");
  auto idle = make({2 << 20});
  must(own->expose(idle)).drop();
  auto direct = must(own->expose(make({2 << 20}, 1)));
  auto staged = must(own->expose(make({2 << 20}, 2)));
  EXPECT_EQ(own->statistics().evictions, 1);
  EXPECT_TRUE(says(routes_of(own), "rdma", "would not fit"));
  auto target = make({2 << 20}, 999, dtype::u8, memory_kind::ordinary);
  for (uint64_t seed : {1, 2}) {
    must(own->read((seed == 1 ? direct : staged).handle(), target).get());
    EXPECT_TRUE(bytes_of(target) == bytes_for({2 << 20}, seed));
  }
  EXPECT_EQ(routes_of(own).bytes_by_route, (route_bytes{{"rdma", 2 << 20}, {"staging", 2 << 20}}));
}

TEST_F(gpu_double, whichever_call_fails_nothing_is_wrong_and_the_next_transfer_works) {
  using enum memory_kind;
  dims shape{40, 300};
  for (auto [transport, kind, is_apart] : {std::tuple{"shm", gpu, true},
                                           {"shm", gpu_mapped, true},
                                           {"tcp", gpu, false},
                                           {"verbs", gpu_mapped, false}}) {
    fake_verbs nics{{{"fake0"}}};
    options.staging_budget = 128 << 10;
    int64_t nth = 0;
    for (bool has_failed = true; has_failed;) {
      auto own = start(transport);
      auto owner = is_apart ? std::make_unique<agent>(options) : std::make_unique<agent>(*own);
      auto remote = owner->expose(kind, dtype::u8, shape, 1, access_rights::read_write);
      auto target = make(shape);
      auto source = make(shape, 2);
      auto part = [](const auto& whole) { return must(whole.slice(1, 0, 299)); };
      fail_call(++nth);
      auto read = own->read(remote, target).get();
      auto written = own->write(part(remote), part(source)).get();
      has_failed = fail_call(0);
      EXPECT_TRUE(has_failed || (read && written));
      EXPECT_TRUE(!read || bytes_of(target) == bytes_for(shape, 1)) << transport << " " << nth;
      EXPECT_TRUE(!written ||
                  owner->content(remote).starts_with(bytes_for(shape, 2).substr(0, 299)));
      must(own->write(remote, source).get());
      must(own->read(remote, target).get());
      ASSERT_TRUE(bytes_of(target) == bytes_for(shape, 2)) << transport << " " << nth;
    }
    EXPECT_GT(nth, 5);
  }
  EXPECT_TRUE(eventually([] { return count("events") + count("handles") == 0; }));
}

} // namespace
} // namespace shardwire::test
