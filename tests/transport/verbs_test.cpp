// What Soft-RoCE cannot show, on the strict double: other fabrics, NIC choice, and failing calls.

#include <sched.h>

#include "shardwire/transport/rdma/pci_distance.hpp"
#include "shardwire/transport/verbs/queue_pair.hpp"
#include "support/scoped_variable.hpp"
#include "transport/growing_allocator.hpp"
#include "transport/verbs_bed.hpp"

namespace shardwire::test::on_verbs {
namespace {

TEST(verbs_double, objects_to_what_soft_roce_forgives) {
  fake_verbs nics{{{"fake0"}}};
  auto rails = must(choose_rails(*must(verbs_api::load()), {})).chosen;
  auto memory = make(fake_verbs::max_message + 1, 0);
  auto region =
      must(rails[0]->register_memory(memory.base, memory.geometry.bytes(), access_flags(true)));
  auto near = must(queue_pair::create(rails, 0, 2));
  auto far = must(queue_pair::create(rails, 0, 0));
  must(near->connect(far->address()));
  must(far->connect(near->address()));
  auto post = [&](uint32_t length) {
    ibv_sge part{reinterpret_cast<uintptr_t>(memory.base), length, region->lkey};
    ibv_send_wr request{0, nullptr, &part, 1, IBV_WR_RDMA_READ};
    request.wr.rdma = {part.addr, region->rkey};
    ibv_send_wr* refused = nullptr;
    return ibv_post_send(near->get(), &request, &refused);
  };
  ASSERT_EQ(post(1), 0);
  ASSERT_EQ(post(fake_verbs::max_message + 1), 0);
  names seen;
  ASSERT_TRUE(eventually([&] { return !(seen = nics.take_violations()).empty(); }));
  EXPECT_EQ(seen, names{"a message is too long"});
  EXPECT_EQ(post(1), ENOMEM) << "both are done, but no completion has been polled";
  EXPECT_EQ(nics.take_violations(), names{"the send queue overflowed"});
}

TEST(verbs_addressing, infiniband_goes_by_lid_and_roce_by_its_routable_gid) {
  for (bool ethernet : {false, true}) {
    fake_verbs nics{{{"fake0", ethernet}}};
    EXPECT_EQ(two_engines{only_verbs}.read(), "verbs");
    auto path = nics.last_path();
    EXPECT_EQ(path.is_global, ethernet);
    EXPECT_EQ(path.dlid != 0, !ethernet);
    EXPECT_EQ(path.grh.sgid_index, ethernet ? fake_verbs::routable_gid_index : 0);
  }
}

TEST(verbs_addressing, settings_override_the_nic_the_port_the_gid_and_the_class) {
  fake_verbs nics{{{"a"}, {.name = "b", .ports = 2}}};
  EXPECT_EQ(chosen({}), (names{"a:1", "b:1", "b:2"}));
  EXPECT_EQ(chosen({.nics = "b:2, a"}), (names{"b:2", "a:1"}));
  EXPECT_EQ(chosen({.nics = "b", .rails = 1}), names{"b:1"});
  auto options = only_verbs;
  options.nic_port = 2;
  options.gid_index = 1;
  options.traffic_class = 106;
  EXPECT_EQ(two_engines{options}.read(), "verbs");
  EXPECT_EQ(nics.last_path().port_num, 2);
  EXPECT_EQ(nics.last_path().grh.sgid_index, 1);
  EXPECT_EQ(nics.last_path().grh.traffic_class, 106);
  EXPECT_TRUE(fails_with(engine::start({.token = "t", .nics = "c"}), errc::invalid_argument,
                         "a:1, b:1, b:2"));
  EXPECT_TRUE(fails_with(engine::start({.token = "t", .gid_index = 7}), errc::invalid_argument,
                         "gid_index 7"));
  nics.set_link("a", false, true);
  EXPECT_EQ(chosen({}), (names{"b:1", "b:2"}));
}

TEST(verbs_addressing, a_gid_of_this_process_comes_before_those_of_its_neighbours) {
  fake_verbs nics{{{.name = "fake0", .has_own_address = true}}};
  EXPECT_EQ(two_engines{only_verbs}.read(), "verbs");
  EXPECT_EQ(nics.last_path().grh.sgid_index, fake_verbs::routable_gid_index + 1);
}

TEST(verbs_addressing,
     the_fastest_ports_of_one_link_layer_are_chosen_in_the_order_of_their_numbers) {
  fake_verbs nics{{{.name = "mlx5_0", .ethernet = false, .speed = 128, .width = 1},
                   {.name = "mlx5_1", .ethernet = true, .speed = 128},
                   {.name = "mlx5_10", .ethernet = false, .speed = 128},
                   {.name = "mlx5_2", .ethernet = false, .speed = 128},
                   {.name = "mlx5_3", .ethernet = false, .speed = 64}}};
  EXPECT_EQ(chosen({}), (names{"mlx5_2:1", "mlx5_10:1"}));
  EXPECT_EQ(chosen({.nics = "mlx5_0,mlx5_1"}), (names{"mlx5_0:1", "mlx5_1:1"}));
  for (const auto* name : {"mlx5_2", "mlx5_10"})
    nics.set_link(name, false, true);
  EXPECT_EQ(chosen({}), names{"mlx5_1:1"});
}

TEST(verbs_writes, one_over_several_rails_is_in_memory_when_it_ends) {
  fake_verbs nics{{{.name = "a", .holds_writes = true},
                   {.name = "b", .holds_writes = true},
                   {.name = "c", .holds_writes = true}}};
  two_engines both{only_verbs};
  auto memory = make(32 * mebibyte, 1);
  auto exposed = must(both.owner->expose(memory, {access_rights::read_write}));
  for (uint64_t seed = 2; seed < 5; ++seed) {
    auto source = make(32 * mebibyte, seed);
    must(both.reader->write(exposed.handle(), source).get());
    ASSERT_TRUE(bytes_of(memory) == bytes_of(source));
  }
  for (const auto& [rail, bytes] : both.reader->statistics().bytes_by_rail)
    EXPECT_GT(bytes, 0) << rail;
}

TEST(verbs_addressing, rails_are_paired_by_subnet_and_not_by_order) {
  fake_verbs nics{{{"a"}, {"b"}}};
  auto options = only_verbs;
  two_engines both{options};
  options.nics = "b";
  both.reader = must(engine::start(options));
  nics.set_link("a", false, false);
  EXPECT_EQ(both.read(), "verbs");
}

TEST(pci_distance, the_nearest_nic_is_chosen_on_a_synthetic_topology) {
  scoped_variable topology{"HWLOC_XMLFILE", SHARDWIRE_SOURCE_DIR "/tests/data/two-sockets.xml"};
  names by_distance{"same_switch", "next_switch", "same_bridge",
                    "same_socket", "far_socket",  "unlisted"};
  auto distances = must(measure_distances(by_distance, "0000:13:00.0"));
  for (size_t i = 1; i < distances.size(); ++i)
    EXPECT_LT(distances[i - 1], distances[i]) << by_distance[i];
  EXPECT_TRUE(
      fails_with(measure_distances(by_distance, "0000:99:00.0"), errc::invalid_argument, "lspci"));

  fake_verbs nics{{{"far_socket"}, {"same_socket"}, {"same_switch"}, {"unlisted"}}};
  EXPECT_EQ(chosen({.nics_near = "0000:13:00.0"}), names{"same_switch:1"});
  EXPECT_EQ(chosen({.nics_near = "0000:13:00.0", .rails = 2}),
            (names{"same_switch:1", "same_socket:1"}));
  EXPECT_EQ(chosen({.nics_near = "0000:81:00.0"}), names{"far_socket:1"});

  cpu_set_t before;
  cpu_set_t second_core{};
  CPU_SET(1, &second_core);
  ::sched_getaffinity(0, sizeof before, &before);
  if (::sched_setaffinity(0, sizeof second_core, &second_core) != 0)
    GTEST_SKIP() << "this process may not run on core 1";
  EXPECT_EQ(chosen({}), names{"far_socket:1"});
  ::sched_setaffinity(0, sizeof before, &before);
}

TEST(verbs_faults, a_nic_that_makes_no_queue_pair_is_passed_over) {
  fake_verbs nics{{{.name = "fake0", .makes_queue_pairs = false}}};
  two_engines both{verbs_then_tcp};
  EXPECT_EQ(both.read(), "tcp");
  auto reason = must(both.reader->locate(both.owner->self()).get()).reason;
  EXPECT_NE(reason.find("cannot make a queue pair"), std::string::npos) << reason;
}

TEST(verbs_faults, transfers_stripe_fail_over_to_a_rail_then_to_tcp_and_come_back) {
  for (bool with_event : {false, true}) {
    fake_verbs nics{{{"a"}, {"b"}}};
    two_engines both{verbs_then_tcp};
    both.write_despite([] {});
    for (const auto& [rail, bytes] : both.reader->statistics().bytes_by_rail)
      EXPECT_GT(bytes, 100 * mebibyte) << rail;

    both.write_despite([&] { nics.set_link("a", false, with_event); });
    EXPECT_EQ(both.reader->statistics().rail_failovers, 1);
    EXPECT_EQ(both.reader->statistics().bytes_by_transport.at("tcp"), 0);
    both.write_despite([&] { nics.set_link("b", false, with_event); });
    EXPECT_EQ(both.reader->statistics().transport_failovers, 1);
    EXPECT_EQ(both.read(), "tcp");
    nics.set_link("a", true, with_event);
    EXPECT_TRUE(eventually([&] { return both.read() == "verbs"; }));
  }
}

TEST(verbs_faults, an_asynchronous_error_rebuilds_the_queue_pair) {
  fake_verbs nics{{{"fake0"}}};
  two_engines both{only_verbs};
  for (auto event : {IBV_EVENT_QP_FATAL, IBV_EVENT_CQ_ERR})
    both.write_despite([&] { nics.break_queue_pairs(event); });
  EXPECT_EQ(both.reader->statistics().retries, 2);
}

TEST(verbs_faults, a_broken_nic_leaves_new_memory_to_the_other_rail) {
  fake_verbs nics{{{"a"}, {"b"}}};
  two_engines both{verbs_then_tcp};
  both.write_despite([&] { nics.break_device("a"); });
  EXPECT_EQ(both.read(), "verbs");
}

TEST(verbs_faults, a_rail_that_returns_under_load_is_used_again) {
  fake_verbs nics{{{"a"}, {"b"}}};
  two_engines both{only_verbs};
  both.write_despite([&] { nics.set_link("a", false, true); });
  both.write_despite([&] { nics.set_link("a", true, true); });
  auto before = both.reader->statistics().bytes_by_rail.at("a:1");
  both.write_despite([] {});
  EXPECT_GT(both.reader->statistics().bytes_by_rail.at("a:1"), before);
}

TEST(verbs_faults, a_failover_between_transfers_is_counted) {
  fake_verbs nics{{{"a"}}};
  two_engines both{verbs_then_tcp};
  both.read();
  nics.set_link("a", false, true);
  std::this_thread::sleep_for(100ms);
  EXPECT_EQ(both.read(), "tcp");
  EXPECT_EQ(both.read(), "tcp");
  EXPECT_EQ(both.reader->statistics().transport_failovers, 1);
}

TEST(verbs_faults, a_passing_error_does_not_make_a_segment_read_only) {
  fake_verbs nics{{{"a"}}};
  auto own = must(engine::start(only_verbs));
  auto segment = allocate(memory_kind::shareable, dtype::u8, {100});
  nics.fail_call(1, EIO);
  auto first = own->expose(segment);
  EXPECT_TRUE(own->expose(segment, {access_rights::read_write}));
}

TEST(verbs_faults, a_segment_that_can_never_fit_does_not_empty_the_cache_each_time) {
  fake_verbs nics{{{"a"}}};
  auto own = must(engine::start(only_verbs));
  nics.limit_locked_memory(mebibyte / 2);
  auto block = allocate(memory_kind::shareable, dtype::u8, {mebibyte});
  for (int64_t i = 0; i < 10; ++i)
    must(own->expose(must(block.slice(0, i * 100, i * 100 + 100))));
  EXPECT_EQ(own->statistics().evictions, 0);
}

TEST(verbs_faults, cancelling_one_transfer_restarts_no_other) {
  fake_verbs nics{{{"fake0"}}};
  two_engines both{only_verbs};
  both.read();
  auto start = [&](const view& target, int times) {
    return both.reader->read(std::vector<transfer_item>(times, {both.exposed.handle(), target}));
  };
  auto connections = both.reader->statistics().connections;
  auto kept_target = make(mebibyte, 0);
  auto cancelled_target = make(mebibyte, 0);
  auto untouched = bytes_of(cancelled_target);
  auto kept = start(kept_target, 1000);
  auto cancelled = start(cancelled_target, 20000);
  auto moved = [&] { return both.reader->statistics().bytes_by_transport.at("verbs"); };
  ASSERT_TRUE(eventually([&] { return moved() > 20 * mebibyte; }));
  cancelled.cancel();
  EXPECT_TRUE(fails_with(cancelled.get(), errc::cancelled));
  filled(cancelled_target, 0);
  EXPECT_EQ(must(kept.get()).wire_bytes, 1000 * mebibyte);
  EXPECT_TRUE(bytes_of(kept_target) == bytes_of(both.memory));
  EXPECT_TRUE(bytes_of(cancelled_target) == untouched);
  EXPECT_EQ(both.reader->statistics().connections, connections);
  EXPECT_EQ(both.reader->statistics().retries, 0);
}

TEST(verbs_faults, an_idle_engine_makes_no_call) {
  fake_verbs nics{{{"fake0"}}};
  two_engines both{only_verbs};
  both.read();
  EXPECT_TRUE(eventually([&] {
    auto before = nics.calls();
    std::this_thread::sleep_for(200ms);
    return nics.calls() == before;
  }));
}

TEST(verbs_faults, a_registration_that_hit_the_limit_is_tried_again) {
  fake_verbs nics{{{"fake0"}}};
  nics.limit_locked_memory(0);
  auto own = must(engine::start(only_verbs));
  auto lenient = must(engine::start(verbs_then_tcp));
  auto tensor = allocate(memory_kind::shareable, dtype::u8, {100});
  EXPECT_TRUE(fails_with(own->expose(tensor), errc::limit));
  auto degraded = must(lenient->expose(tensor));
  EXPECT_EQ(degraded.handle().descriptor().route("verbs"), nullptr);
  nics.limit_locked_memory(INT64_MAX);
  EXPECT_NE(must(lenient->expose(tensor)).handle().descriptor().route("verbs"), nullptr);
  auto exposed = must(own->expose(tensor));
  EXPECT_TRUE(lenient->read(exposed.handle(), make(100, 0)).get());
}

/// A tensor that spans two registrations of one segment.
struct grown_segment {
  explicit grown_segment(engine& owner) {
    owner.set_scanner(allocator);
    allocator->map(0, 2);
    head = owner.expose(allocator->tensor(0, 100));
    allocator->map(2, 2);
    spanning =
        filled(allocator->tensor(growing_allocator::chunk + 7, 2 * growing_allocator::chunk), 1);
  }

  std::shared_ptr<growing_allocator> allocator = std::make_shared<growing_allocator>();
  expected<buffer> head;
  view spanning;
};

TEST(indirect_keys, join_extents_only_on_mlx5_and_only_when_asked) {
  for (auto [mlx5, asked] : {std::pair{true, true}, {true, false}, {false, true}}) {
    fake_verbs nics{{{"a", true, mlx5}, {"b", true, mlx5}}};
    auto options = only_verbs;
    options.indirect_keys = asked;
    two_engines both{options};
    grown_segment memory{*both.owner};
    auto whole = must(both.owner->expose(memory.spanning, {access_rights::read_write}));
    auto part = must(both.owner->expose(must(memory.spanning.slice(0, 100, 100000))));
    EXPECT_EQ(whole.handle().descriptor().route("verbs")->extents.size(), mlx5 && asked ? 1 : 2);
    EXPECT_EQ(nics.indirect_keys(), mlx5 && asked ? 2 : 0)
        << "one per rail, shared by both tensors";
    auto source = make(memory.spanning.geometry.bytes(), 2);
    must(both.reader->write(whole.handle(), source).get());
    EXPECT_TRUE(bytes_of(memory.spanning) == bytes_of(source));
    auto target = make(99900, 0);
    must(both.reader->read(part.handle(), target).get());
    EXPECT_TRUE(bytes_of(target) == bytes_of(source).substr(100, 99900));
  }
}

TEST(verbs_faults, any_one_call_may_fail_with_no_wrong_byte_no_leak_and_no_lost_transfer) {
  auto options = verbs_then_tcp;
  options.indirect_keys = true;
  int64_t nth = 1;
  for (bool failed = true; failed; ++nth) {
    SCOPED_TRACE("call " + std::to_string(nth));
    fake_verbs nics{{{"a", true, true}}};
    nics.fail_call(nth);
    two_engines both{options};
    grown_segment memory{*both.owner};
    auto exposed = must(both.owner->expose(memory.spanning, {access_rights::read_write}));
    auto local = make(memory.spanning.geometry.bytes(), 2);
    must(both.reader->read(exposed.handle(), local).get(20s));
    ASSERT_TRUE(bytes_of(local) == bytes_of(memory.spanning));
    must(both.reader->write(exposed.handle(), filled(local, 3)).get(20s));
    ASSERT_TRUE(bytes_of(local) == bytes_of(memory.spanning));
    failed = nics.call_failed();
  }
  EXPECT_GT(nth, 50);
}

} // namespace
} // namespace shardwire::test::on_verbs
