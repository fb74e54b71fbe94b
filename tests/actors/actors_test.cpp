#include <csignal>

#include "actors/node.hpp"
#include "shardwire/runtime/process_group.hpp"
#include "support/processes.hpp"
#include "support/tensors.hpp"

namespace shardwire::test {
namespace {

using namespace std::chrono_literals;

struct peer_process {
  peer_process() {
    int ends[2];
    EXPECT_EQ(::pipe(ends), 0);
    unique_fd reading{ends[0]};
    group =
        must(process_group::launch({{.arguments = {SHARDWIRE_TEST_PEER}, .output = ends[1]}}, {}));
    ::close(ends[1]);
    std::string line(256, '\0');
    line.resize(std::max<ssize_t>(::read(reading.get(), line.data(), line.size()), 0));
    address = must(peer_id::parse(line));
  }

  std::unique_ptr<process_group> group;
  peer_id address;
};

TEST(links, a_lost_peer_fails_open_and_new_requests_at_once) {
  node own;
  peer_process peer;
  auto remote = must(own.wire->find_actor(peer.address, "doubler").get());
  auto from_a_thread = ask<void>(remote, caf::get_atom_v);
  caf::scoped_actor self{own.system};
  auto from_an_actor = compat::request(self, remote, caf::infinite, caf::get_atom_v);
  promise<void> monitored;
  remote->attach_functor([monitored] { monitored.set({}); });
  ASSERT_EQ(must(ask<int32_t>(remote, 21).get()), 42);

  peer.group.reset();
  EXPECT_TRUE(fails_with(from_a_thread.get(20s), errc::peer_lost, to_string(peer.address)));
  error seen;
  // NOLINTNEXTLINE(performance-move-const-arg): CAF 1.x needs it.
  std::move(from_an_actor)
      .receive([] { ADD_FAILURE(); }, [&](const caf::error& e) { seen = from_caf(e); });
  EXPECT_EQ(seen.code, errc::peer_lost);
  EXPECT_TRUE(fails_with(ask<int32_t>(remote, 1).get(20s), errc::peer_lost));
  EXPECT_TRUE(monitored.get_future().get(20s));
  EXPECT_TRUE(fails_with(own.wire->find_actor(peer.address, "doubler").get(), errc::peer_lost));
}

TEST(links, asking_an_actor_from_a_message_also_fails_when_its_peer_is_lost) {
  node own;
  peer_process peer;
  auto found = must(own.wire->find_actor(peer.address, "doubler").get());
  auto raw = must(ask<caf::actor>(found, caf::connect_atom_v).get());
  auto open = ask<void>(raw, caf::get_atom_v);
  ASSERT_EQ(must(ask<int32_t>(raw, 21).get()), 42);
  peer.group.reset();
  EXPECT_TRUE(fails_with(open.get(5s), errc::peer_lost));
  EXPECT_TRUE(fails_with(ask<int32_t>(raw, 1).get(5s), errc::peer_lost));
}

TEST(links, a_monitor_sees_the_remote_actors_own_exit_reason) {
  node own;
  node other;
  promise<caf::error> reason;
  auto found = must(own.wire->find_actor(other.wire->address(), "doubler").get());
  found->attach_functor([reason](const caf::error& why) { reason.set(why); });
  ASSERT_EQ(must(ask<int32_t>(found, 21).get()), 42);
  stop_actor(other.served);
  EXPECT_TRUE(must(reason.get_future().get(20s)) == caf::exit_reason::user_shutdown);
}

TEST(links, a_frozen_peer_costs_only_a_deadline) {
  node own;
  peer_process peer;
  freeze_process(peer.group->pid(0));
  EXPECT_TRUE(fails_with(own.wire->find_actor(peer.address, "doubler").get(100ms), errc::deadline));
  ::kill(peer.group->pid(0), SIGCONT);
  EXPECT_EQ(must(ask<int32_t>(must(own.wire->find_actor(peer.address, "doubler").get()), 2).get()),
            4);
}

TEST(links, a_request_with_no_timeout_fails_when_the_peer_is_frozen_however_the_handle_came) {
  configured config;
  caf::actor_system system{config};
  runtime own{system, {.token = "actors", .frozen_after = 500ms}};
  peer_process peer;
  auto found = must(own.find_actor(peer.address, "doubler").get());
  auto from_a_message = must(ask<caf::actor>(found, caf::connect_atom_v).get());
  auto unanswered = ask<void>(found, caf::get_atom_v);
  EXPECT_FALSE(unanswered.wait_for(1500ms)) << "an actor that takes its time is not frozen";
  freeze_process(peer.group->pid(0));
  EXPECT_TRUE(fails_with(ask<int32_t>(from_a_message, 1).get(20s), errc::deadline, "frozen"));
  EXPECT_TRUE(fails_with(unanswered.get(20s), errc::deadline, "frozen"));
  ::kill(peer.group->pid(0), SIGCONT);
  EXPECT_EQ(must(ask<int32_t>(found, 2).get(20s)), 4);
}

TEST(links, a_process_exits_though_peers_have_seen_an_actor_that_nobody_stops) {
  node own;
  promise<int> status;
  auto child = must(
      process_group::launch({{.arguments = {SHARDWIRE_TEST_PEER, to_string(own.wire_address)}}},
                            [status](const process_exit& ended) { status.set(ended.status); }));
  EXPECT_EQ(must(status.get_future().get(20s)), 0);
  EXPECT_TRUE(must(ask<caf::actor>(own.served, caf::ok_atom_v).get()));
}

TEST(links, simultaneous_dials_leave_one_link_that_works) {
  for (int round = 0; round < 100; ++round) {
    std::array<node, 2> nodes;
    std::vector<future<caf::actor>> found;
    found.reserve(4);
    for (int i = 0; i < 4; ++i)
      found.push_back(nodes[i % 2].wire->find_actor(nodes[1 - i % 2].wire->address(), "doubler"));
    for (const auto& one : found)
      ASSERT_EQ(must(ask<int32_t>(must(one.get()), round).get(20s)), 2 * round);
    EXPECT_EQ(must(found[0].get()), must(found[2].get()));
  }
}

TEST(links, finding_needs_the_token_the_name_and_the_incarnation) {
  node own;
  node stranger{"another"};
  node member;
  auto address = own.wire->address();
  EXPECT_TRUE(fails_with(stranger.wire->find_actor(address, "doubler").get(), errc::auth));
  EXPECT_TRUE(fails_with(member.wire->find_actor(address, "tripler").get(), errc::not_found));
  EXPECT_TRUE(own.wire->find_actor(address, "doubler").get());
  ++address.incarnation;
  EXPECT_TRUE(fails_with(member.wire->find_actor(address, "doubler").get(), errc::stale_handle));
  address.incarnation = 0;
  EXPECT_TRUE(member.wire->find_actor(address, "doubler").get());
  EXPECT_TRUE(own.wire->find_actor(address, "doubler").get());
}

TEST(buffer_actor, advertises_handles_that_another_process_reads) {
  node own;
  peer_process peer;
  auto buffers = must(own.wire->find_actor(peer.address, "buffers").get());
  auto offer = must(ask<advertisement>(buffers, caf::get_atom_v).get());
  ASSERT_EQ(offer.bindings.size(), 1);
  EXPECT_EQ(offer.bindings[0].region, box::whole({4, 4}));
  auto target = must(view::allocate(dtype::f32, {4, 4}));
  auto weights = must(ask<handle>(buffers, caf::get_atom_v, std::string{"w"}).get());
  must(own.wire->read(weights, target).get());
  EXPECT_EQ(bytes_of(target), bytes_of(filled(must(view::allocate(dtype::f32, {4, 4})), 1)));

  must(ask<void>(buffers, caf::delete_atom_v, std::string{"w"}).get());
  EXPECT_TRUE(fails_with(own.wire->read(offer.handles[0], target).get(), errc::stale_handle));
  EXPECT_TRUE(fails_with(ask<handle>(buffers, caf::get_atom_v, std::string{"w"}).get(),
                         errc::not_found, "tensor 'w'"));
}

TEST(buffer_actor, a_put_replaces_whole_or_not_at_all_and_its_end_drops_everything) {
  node own;
  auto buffers = must(own.wire->spawn_buffer_actor());
  auto tensor = must(view::allocate(dtype::u8, {4}));
  auto target = must(view::allocate(dtype::u8, {4}));
  auto put = [&](held_tensors tensors) {
    return ask<void>(buffers, caf::put_atom_v, std::move(tensors)).get();
  };
  auto current = [&] {
    return must(ask<handle>(buffers, caf::get_atom_v, std::string{"w"}).get());
  };
  must(put({{"w", tensor}}));
  auto first = current();
  EXPECT_TRUE(fails_with(put({{"w", tensor}, {"bad", tensor.with({dtype::u8, {4}, {}})}}),
                         errc::invalid_argument, "'bad'"));
  must(own.wire->read(first, target).get());
  must(put({{"w", tensor}}));
  EXPECT_TRUE(fails_with(own.wire->read(first, target).get(), errc::stale_handle));
  must(own.wire->read(current(), target).get());
  caf::anon_send_exit(buffers, caf::exit_reason::user_shutdown);
  EXPECT_TRUE(eventually([&] { return own.wire->statistics().buffers == 0; }));
}

TEST(registration_actor, serves_other_tensors_while_a_scan_blocks) {
  struct slow_scanner : segment_scanner {
    expected<std::vector<segment>> scan() override {
      entered.set({});
      may_finish.get_future().wait_for(20s);
      return std::vector<segment>{{memory.base, 4096}};
    }
    view memory = must(view::allocate(dtype::u8, {4096}));
    promise<void> entered;
    promise<void> may_finish;
  };
  node own;
  auto scanner = std::make_shared<slow_scanner>();
  must(own.wire->set_scanner(scanner));
  auto waiting = own.wire->expose(must(scanner->memory.slice(0, 0, 10)));
  must(scanner->entered.get_future().get(20s));
  must(own.wire->expose(must(allocate_shareable(dtype::u8, {10}))).get(10s));
  EXPECT_FALSE(waiting.done());
  std::vector<future<buffer>> queued;
  queued.reserve(50);
  for (int64_t i = 0; i < 50; ++i)
    queued.push_back(own.wire->expose(must(scanner->memory.slice(0, 200 + i, 201 + i))));
  must(own.wire->expose(must(allocate_shareable(dtype::u8, {10}))).get(10s)); // All have arrived.
  scanner->may_finish.set({});
  for (const auto& one : queued)
    must(one.get());
  auto first = must(waiting.get());
  auto second = must(own.wire->expose(must(scanner->memory.slice(0, 100, 110))).get());
  EXPECT_EQ(own.wire->statistics().scans, 1);
  EXPECT_EQ(own.wire->statistics().registered_bytes, 4096);
}

TEST(runtime, an_actor_hears_of_writes_and_answers_with_atomics_and_locality) {
  node own;
  node other;
  caf::scoped_actor self{own.system};
  auto word = must(view::allocate(dtype::u64, {}));
  auto exposed = must(own.wire
                          ->expose(word, {access_rights::read_write, "word",
                                          notify_actor(caf::actor_cast<caf::actor>(self))})
                          .get());
  must(
      other.wire->write(exposed.handle(), must(view::allocate(dtype::u64, {})), {.notification = 5})
          .get());
  uint64_t tag = 0;
  self->receive([&](const write_notice& notice) { tag = notice.tag; }, caf::after(20s) >> [] {});
  EXPECT_EQ(tag, 5);

  auto client = other.system.spawn(
      [wire = other.wire->ref()](caf::event_based_actor* actor) -> caf::behavior {
        return {[=](const handle& target) { return respond(actor, wire.fetch_add(target, 3)); },
                [=](const peer_id& peer) { return respond(actor, wire.locate(peer)); }};
      });
  EXPECT_EQ(must(ask<uint64_t>(client, exposed.handle()).get()), 0);
  EXPECT_EQ(*word.data<uint64_t>(), 3);
  EXPECT_EQ(must(ask<locality>(client, own.wire->address()).get()).kind, reach::same_process);
}

using reader = caf::typed_actor<compat::signature<transfer_report, handle>>;

reader::behavior_type read_into(reader::pointer self, const runtime_ref& wire, const view& target) {
  return {[=](const handle& source) -> caf::result<transfer_report> {
    return respond(self, wire.read(source, target));
  }};
}

TEST(runtime, a_typed_actor_is_named_found_asked_and_stopped) {
  node there;
  node here;
  auto source = must(view::allocate(dtype::f32, {4}));
  auto target = must(view::allocate(dtype::f32, {4}));
  source.data<float>()[3] = 7;
  auto exposed = must(here.wire->expose(source).get());
  reader own = there.system.spawn(read_into, there.wire->ref(), target);
  must(there.wire->name_actor("reader", own));
  auto found =
      caf::actor_cast<reader>(must(here.wire->find_actor(there.wire_address, "reader").get()));

  must(ask<transfer_report>(found, exposed.handle()).get(20s));
  EXPECT_EQ(target.data<float>()[3], 7);
  auto stale = exposed.handle();
  exposed = {};
  EXPECT_TRUE(fails_with(ask<transfer_report>(own, stale).get(20s), errc::stale_handle));
  must(stop_actor(own).get(20s));
  EXPECT_TRUE(fails_with(ask<transfer_report>(found, stale).get(20s), errc::peer_lost));
}

TEST(runtime, a_buffer_is_dropped_with_its_last_copy) {
  node own;
  auto exposed = must(own.wire->expose(must(view::allocate(dtype::u8, {4}))).get());
  auto weights = exposed.handle();
  exposed = {};
  // The registration actor has a copy until it has finished with the request.
  must(own.wire->release_idle_registrations());
  EXPECT_TRUE(fails_with(own.wire->read(weights, must(view::allocate(dtype::u8, {4}))).get(),
                         errc::stale_handle));
}

TEST(runtime, its_end_fails_what_is_pending_and_what_comes_later) {
  node own;
  peer_process peer;
  auto reference = own.wire->ref();
  auto request =
      ask<void>(must(reference.find_actor(peer.address, "doubler").get()), caf::get_atom_v);
  auto tensor = must(view::allocate(dtype::u8, {4}));
  auto exposed = must(reference.expose(tensor).get());
  promise<void> never;
  auto transfer = reference.read(exposed.handle(), tensor, {.ready = never.get_future()});
  own.wire.reset();
  EXPECT_TRUE(fails_with(request.get(20s), errc::cancelled));
  EXPECT_TRUE(fails_with(transfer.get(20s), errc::cancelled));
  EXPECT_TRUE(fails_with(reference.expose(tensor).get(), errc::cancelled, "ended"));
  EXPECT_TRUE(fails_with(reference.status(), errc::cancelled));
}

TEST(runtime, its_end_stops_buffer_actors_that_peers_have_seen) {
  node own;
  node other;
  auto buffers = must(own.wire->spawn_buffer_actor());
  must(own.wire->name_actor("buffers", buffers));
  auto remote = must(other.wire->find_actor(own.wire->address(), "buffers").get());
  own.wire.reset();
  // On an actor that has ended, this runs at once. One attached earlier would run after the
  // runtime's own, and so perhaps after this thread has gone on.
  promise<void> ended;
  buffers->attach_functor([ended] { ended.set({}); });
  EXPECT_TRUE(ended.get_future().done());
  EXPECT_TRUE(fails_with(ask<advertisement>(remote, caf::get_atom_v).get(20s), errc::peer_lost));
}

TEST(runtime, checks_settings_that_were_assigned) {
  caf::actor_system_config config;
  configure(config);
  caf::actor_system system{config};
  auto status_with = [&](const settings& given) { return runtime{system, given}.status(); };
  EXPECT_TRUE(fails_with(status_with({.encrypt = "everything"}), errc::invalid_argument,
                         "use one of off, control, all"));
  EXPECT_TRUE(fails_with(status_with({.fan_out = 1}), errc::invalid_argument, "fan_out"));
  EXPECT_TRUE(status_with({.encrypt = "ALL", .timeout = duration::max()}));
}

TEST(runtime, says_when_configure_was_not_called) {
  caf::actor_system_config config;
  caf::actor_system system{config};
  runtime wire{system};
  EXPECT_TRUE(fails_with(wire.status(), errc::invalid_argument, "shardwire::configure"));
  EXPECT_TRUE(fails_with(wire.find_actor({}, "x").get(), errc::invalid_argument));
}

} // namespace
} // namespace shardwire::test
