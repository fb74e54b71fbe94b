// What clusters do differently from one host with one NIC, on the double.

#include <sys/resource.h>

#include "shardwire/transport/engine/engine_core.hpp"
#include "shardwire/transport/verbs/send_queue.hpp"
#include "support/captured_log.hpp"
#include "support/scoped_variable.hpp"
#include "transport/verbs_bed.hpp"

namespace shardwire::test::on_verbs {
namespace {

settings changed(settings options, const std::map<std::string, std::string>& changes) {
  for (const auto& [key, value] : changes)
    must(options.set(key, value));
  return options;
}

two_engines owner_and_reader(const settings& owner, const settings& reader) {
  two_engines both{owner};
  both.reader = must(engine::start(reader));
  return both;
}

TEST(verbs_rails, other_pairings_are_tried_when_the_likeliest_fail) {
  fake_verbs nics{{{.name = "a", .ethernet = false, .rail = 0},
                   {.name = "b", .ethernet = false, .rail = 1},
                   {.name = "c", .ethernet = false, .rail = 1},
                   {.name = "d", .ethernet = false, .rail = 0}}};
  auto both = owner_and_reader(changed(verbs_then_tcp, {{"nics", "a,b"}}),
                               changed(verbs_then_tcp, {{"nics", "c,d"}}));
  EXPECT_EQ(both.read(), "verbs");
  both.write_despite([] {});
  for (const auto& [rail, bytes] : both.reader->statistics().bytes_by_rail)
    EXPECT_GT(bytes, 0) << rail;
}

TEST(verbs_rails, a_reader_opens_a_farther_nic_on_the_rail_of_the_owner) {
  for (bool ethernet : {false, true}) {
    fake_verbs nics{{{.name = "a", .ethernet = ethernet, .rail = 0},
                     {.name = "b", .ethernet = ethernet, .rail = 1},
                     {.name = "c", .ethernet = ethernet, .rail = 2}}};
    auto both = owner_and_reader(changed(verbs_then_tcp, {{"nics", "c"}}),
                                 changed(verbs_then_tcp, {{"rails", "1"}}));
    EXPECT_EQ(both.read(), "verbs");
    both.write_despite([] {});
    auto by_rail = both.reader->statistics().bytes_by_rail;
    EXPECT_EQ(by_rail, (decltype(by_rail){{"a:1", 0}, {"c:1", 401 * mebibyte}}));
    auto offered = must(both.reader->expose(make(100, 1)));
    EXPECT_EQ(offered.handle().descriptor().route("verbs")->guard.keys.size(), 1);
  }
}

TEST(verbs_rails, a_reader_uses_its_slower_link_layer_for_an_owner_that_has_no_other) {
  fake_verbs nics{{{.name = "fast", .ethernet = false, .speed = 128}, {.name = "slow"}}};
  EXPECT_EQ(owner_and_reader(changed(verbs_then_tcp, {{"nics", "slow"}}), verbs_then_tcp).read(),
            "verbs");
}

TEST(verbs_rails, no_nic_is_opened_that_the_settings_leave_out) {
  fake_verbs nics{{{.name = "a", .rail = 0}, {.name = "b", .rail = 1}}};
  EXPECT_EQ(owner_and_reader(changed(verbs_then_tcp, {{"nics", "a"}}),
                             changed(verbs_then_tcp, {{"nics", "b"}}))
                .read(),
            "tcp");
}

TEST(verbs_connecting, a_silent_neighbour_holds_up_neither_loop) {
  fake_verbs nics{{{"a"}, {"b"}}};
  two_engines both{only_verbs};
  auto word =
      must(both.owner->expose(must(view::allocate(dtype::u64, {})), {access_rights::read_write}));
  auto target = make(mebibyte, 0);
  nics.hold_connections(true);
  auto read = both.reader->read(both.exposed.handle(), target);
  EXPECT_TRUE(eventually([&] { return nics.held_connections() == 2; }));
  EXPECT_TRUE(both.reader->fetch_add(word.handle(), 1).wait_for(5s)) << "it needs both loops";
  nics.hold_connections(false);
  must(read.get());
}

TEST(verbs_connecting, a_neighbour_that_answers_late_does_not_cost_the_rail) {
  fake_verbs nics{{{"a"}}};
  two_engines both{verbs_then_tcp};
  nics.time_out_connections(5);
  EXPECT_EQ(both.read(), "verbs");
}

TEST(verbs_connecting, one_that_never_answers_ends_in_tcp) {
  fake_verbs nics{{{"a"}}};
  two_engines both{verbs_then_tcp};
  nics.time_out_connections(1000);
  EXPECT_EQ(both.read(), "tcp");
  EXPECT_NE(both.reader->statistics().tcp_fallback_cause.find("timed out"), std::string::npos);
}

TEST(verbs_settings, the_first_partition_with_full_membership_is_used) {
  fake_verbs nics{{{.name = "a", .ethernet = false, .pkeys = {0x7FFF, 0x8000, 0x8012, 0x8034, 0}}}};
  EXPECT_EQ(two_engines{verbs_then_tcp}.read(), "verbs");
  EXPECT_EQ(nics.last_connection().pkey_index, 2);
  EXPECT_EQ(two_engines{changed(verbs_then_tcp, {{"pkey_index", "3"}})}.read(), "verbs");
  EXPECT_EQ(nics.last_connection().pkey_index, 3);
  EXPECT_TRUE(fails_with(engine::start(changed(only_verbs, {{"pkey_index", "4"}})),
                         errc::invalid_argument, "no P_Key at pkey_index 4"));
}

TEST(verbs_settings, those_of_nccl_are_the_defaults_and_reach_the_queue_pairs) {
  fake_verbs nics{{{.name = "a", .ethernet = false}}};
  scoped_variable level{"NCCL_IB_SL", "3"};
  scoped_variable timeout{"NCCL_IB_TIMEOUT", "22"};
  scoped_variable retries{"NCCL_IB_RETRY_CNT", "5"};
  scoped_variable own_retries{"SHARDWIRE_RETRY_COUNT", "4"};
  scoped_variable left_to_nccl{"NCCL_IB_TC", "-1"};
  auto options =
      changed(must(settings::from_environment()), {{"transport", "verbs"}, {"token", "t"}});
  EXPECT_EQ(two_engines{options}.read(), "verbs");
  auto used = nics.last_connection();
  EXPECT_EQ(used.ah_attr.sl, 3);
  EXPECT_EQ(used.timeout, 22);
  EXPECT_EQ(used.retry_cnt, 4);
  EXPECT_EQ(used.ah_attr.grh.traffic_class, 0);
}

TEST(verbs_settings, a_subnet_picks_the_gid_and_the_port) {
  fake_verbs nics{{{.name = "a", .has_own_address = true}, {.name = "b"}}};
  EXPECT_EQ(chosen({.gid_subnet = "0.2.0.0/16"}), names{"b:1"});
  EXPECT_EQ(two_engines{changed(only_verbs, {{"gid_subnet", "0.1.1.0/24"}})}.read(), "verbs");
  EXPECT_EQ(nics.last_path().grh.sgid_index, fake_verbs::routable_gid_index);
  EXPECT_TRUE(fails_with(engine::start(changed(only_verbs, {{"gid_subnet", "10.0.0.0/8"}})),
                         errc::unavailable, "no address in gid_subnet"));
  EXPECT_TRUE(fails_with(engine::start(changed(only_verbs, {{"gid_subnet", "10.0.0.0"}})),
                         errc::invalid_argument, "write a subnet"));
}

TEST(verbs_settings, ordering_is_relaxed_for_tensors_and_never_for_generation_words) {
  fake_verbs nics{{{"a"}}};
  for (bool is_on : {true, false}) {
    two_engines both{changed(only_verbs, {{"relaxed_ordering", is_on ? "on" : "off"}})};
    auto route = *both.exposed.handle().descriptor().route("verbs");
    EXPECT_EQ((nics.rights_of(route.extents[0].keys[0]) & IBV_ACCESS_RELAXED_ORDERING) != 0, is_on);
    EXPECT_EQ(nics.rights_of(route.guard.keys[0]) & IBV_ACCESS_RELAXED_ORDERING, 0);
  }
}

/// One reader that has read once from each of several owners.
struct many_owners {
  explicit many_owners(int count) {
    for (int i = 0; i < count; ++i) {
      owners.push_back(must(engine::start(only_verbs)));
      exposed.push_back(must(owners.back()->expose(memory)));
      items.push_back({exposed.back().handle(), make(memory.geometry.bytes(), 0)});
    }
    must(reader->read(items).get());
  }

  view memory = make(4 * mebibyte, 1);
  std::unique_ptr<engine> reader = must(engine::start(only_verbs));
  std::vector<std::unique_ptr<engine>> owners;
  std::vector<buffer> exposed;
  std::vector<transfer_item> items;
};

TEST(verbs_scale, a_rail_has_one_completion_channel_however_many_peers_it_reads) {
  fake_verbs nics{{{"a"}, {"b"}}};
  many_owners all{6};
  EXPECT_EQ(nics.completion_channels(), 2);
}

TEST(verbs_scale, bytes_in_flight_are_bounded_for_the_port) {
  fake_verbs nics{{{"a"}}};
  constexpr int count = 64;
  many_owners all{count};
  for (const auto& one : all.items)
    filled(one.local, 0);
  nics.pause(true);
  auto read = all.reader->read(all.items);
  EXPECT_TRUE(eventually([&] { return nics.posted_bytes() > 0; }));
  all.reader->core().loop->run_and_wait([] {});
  EXPECT_LE(nics.posted_bytes(), send_queue::rail_budget + count * send_queue::least_share);
  nics.pause(false);
  must(read.get());
  for (const auto& one : all.items)
    EXPECT_TRUE(bytes_of(one.local) == bytes_of(all.memory));
}

TEST(verbs_scale, a_runtime_raises_the_soft_limit_on_descriptors) {
  rlimit files{};
  ::getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = 256;
  ASSERT_EQ(::setrlimit(RLIMIT_NOFILE, &files), 0);
  auto own = must(engine::start({.token = "t"}));
  ::getrlimit(RLIMIT_NOFILE, &files);
  EXPECT_EQ(files.rlim_cur, files.rlim_max);
}

TEST(tcp_fallback, is_said_once_with_its_cause_and_counted) {
  const std::pair<fake_nic, std::string> cases[]{
      {{.name = "a", .makes_queue_pairs = false}, "cannot make a queue pair"},
      {{.name = "a", .max_read_depth = 0}, "AWS EFA"}};
  for (const auto& [nic, cause] : cases) {
    fake_verbs nics{{nic}};
    two_engines both{changed(verbs_then_tcp, {{"log_level", "warn"}})};
    auto log = log_of([&] {
      for (int i = 0; i < 3; ++i)
        EXPECT_EQ(both.read(), "tcp");
    });
    EXPECT_EQ(std::ranges::count(log, '\n'), 1) << log;
    EXPECT_NE(log.find(cause), std::string::npos) << log;
    EXPECT_EQ(both.reader->statistics().tcp_fallbacks, 3);
    EXPECT_NE(both.reader->statistics().tcp_fallback_cause.find(cause), std::string::npos);
  }
}

TEST(tcp_fallback, is_none_without_a_device_or_where_tcp_was_asked_for) {
  for (bool has_device : {false, true}) {
    fake_verbs nics{has_device ? std::vector<fake_nic>{{"a"}} : std::vector<fake_nic>{}};
    if (!has_device && std::filesystem::exists("/sys/class/infiniband"))
      continue;
    two_engines both{has_device ? changed(only_verbs, {{"transport", "tcp"}}) : verbs_then_tcp};
    EXPECT_EQ(both.read(), "tcp");
    EXPECT_EQ(both.reader->statistics().tcp_fallbacks, 0);
  }
}

TEST(tcp_fallback, can_be_forbidden_between_hosts) {
  fake_verbs nics{{{.name = "a", .makes_queue_pairs = false}}};
  two_engines both{changed(verbs_then_tcp, {{"tcp_fallback", "false"}})};
  EXPECT_EQ(both.read(), "tcp") << "within a host";
  auto far = std::make_shared<buffer_descriptor>(both.exposed.handle().descriptor());
  ++far->owner.network;
  auto result = both.reader->read(must(handle::make(far, both.memory.geometry)), make(mebibyte, 0));
  EXPECT_TRUE(fails_with(result.get(), errc::unavailable, "cannot make a queue pair"));
}

} // namespace
} // namespace shardwire::test::on_verbs
