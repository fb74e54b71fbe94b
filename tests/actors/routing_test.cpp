// Messages between actors of different runtimes, all of which have one CAF node id.

#include "actors/node.hpp"

namespace shardwire::test {
namespace {

using namespace std::chrono_literals;

/// CAF 0.17 gives equal node ids to containers on one host that are each pid 1.
struct routing : ::testing::Test {
  static caf::actor find(node& from, node& owner, const std::string& name = "doubler") {
    return must(from.wire->find_actor(owner.wire->address(), name).get());
  }

  static future<caf::error> end_of(const caf::actor& actor) {
    promise<caf::error> reason;
    actor->attach_functor([reason](const caf::error& why) { reason.set(why); });
    return reason.get_future();
  }

  node first;
  node second{"actors", first.system.node()};
  node third{"actors", first.system.node()};
};

// CAF 1.1 deprecates exit handlers, but they are the one way that both versions have.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

/// Links itself to the actor that it is sent, and passes each exit message on.
caf::behavior link_watcher(caf::event_based_actor* self, const caf::actor& listener) {
  self->set_exit_handler([self, listener](const caf::exit_msg& exit) {
    if (exit.source && exit.source != self->address())
      tell(listener, caf::actor_cast<caf::actor>(exit.source), exit.reason);
    else
      self->quit(exit.reason);
  });
  return {[self](const caf::actor& other) {
            self->link_to(other);
            return caf::ok_atom_v;
          },
          [](caf::get_atom) { return caf::ok_atom_v; }};
}

#pragma GCC diagnostic pop

TEST_F(routing, each_name_leads_to_the_runtime_that_was_asked) {
  std::array<node*, 3> nodes{&first, &second, &third};
  for (int32_t i = 0; i < 3; ++i)
    must(nodes[i]->wire->name_actor("number", nodes[i]->system.spawn([i]() -> caf::behavior {
      return {[i](caf::get_atom) { return i; }};
    })));
  for (auto* from : nodes)
    for (int32_t i = 0; i < 3; ++i)
      EXPECT_EQ(must(ask<int32_t>(find(*from, *nodes[i], "number"), caf::get_atom_v).get(20s)), i);
  EXPECT_NE(find(first, second), find(first, third));
  EXPECT_NE(find(first, second), first.served);
}

TEST_F(routing, a_handle_in_a_message_keeps_its_identity) {
  auto remote = find(first, second);
  std::vector<caf::actor> sent{first.served, remote, nullptr, find(first, third), first.served};
  EXPECT_EQ(must(ask<std::vector<caf::actor>>(remote, sent).get(20s)), sent);
  EXPECT_EQ(must(ask<caf::actor>(remote, caf::connect_atom_v).get(20s)), remote);
  must(ask<void>(remote, caf::put_atom_v, first.served).get(20s));
  EXPECT_EQ(must(ask<caf::actor>(second.served, caf::ok_atom_v).get()), find(second, first));
}

TEST_F(routing, bytes_that_only_look_like_a_handle_stay_as_they_are) {
  auto lookalike = compat::serialize_value(first.system, first.served);
  EXPECT_EQ(must(ask<std::string>(find(first, second), lookalike).get(20s)), lookalike);
}

TEST_F(routing, an_actor_that_was_passed_on_is_reached_directly) {
  must(ask<void>(find(second, first), caf::put_atom_v, find(second, third)).get(20s));
  auto passed = must(ask<caf::actor>(first.served, caf::ok_atom_v).get());
  second.wire.reset();
  EXPECT_EQ(must(ask<int32_t>(passed, 4).get(20s)), 8);
  EXPECT_EQ(passed, find(first, third));
  auto open = ask<void>(passed, caf::get_atom_v);
  stop_actor(third.served);
  EXPECT_TRUE(must(end_of(passed).get(20s)) == caf::exit_reason::user_shutdown);
  EXPECT_TRUE(open.wait_for(20s) && !open.get());
}

TEST_F(routing, a_delegated_request_is_answered_or_fails_with_its_last_receiver) {
  must(ask<void>(second.served, caf::put_atom_v, find(second, third)).get());
  auto remote = find(first, second);
  EXPECT_EQ(must(ask<int32_t>(remote, caf::forward_atom_v, 4).get(20s)), 8);
  third.wire.reset();
  EXPECT_TRUE(fails_with(ask<int32_t>(remote, caf::forward_atom_v, 4).get(20s), errc::peer_lost,
                         to_string(third.wire_address)));
}

TEST_F(routing, an_exit_message_ends_the_remote_actor) {
  auto ended = end_of(second.served);
  must(stop_actor(find(first, second)).get(20s));
  EXPECT_TRUE(must(ended.get(20s)) == caf::exit_reason::user_shutdown);
  EXPECT_EQ(must(ask<int32_t>(first.served, 1).get()), 2);
}

TEST_F(routing, each_of_two_linked_actors_hears_once_of_the_others_end) {
  enum ending { linker_quits, linked_quits, linkers_runtime_ends };
  for (auto how : {linker_quits, linked_quits, linkers_runtime_ends}) {
    caf::scoped_actor here{first.system};
    caf::scoped_actor there{second.system};
    auto linker = first.system.spawn(link_watcher, caf::actor_cast<caf::actor>(here));
    auto linked = second.system.spawn(link_watcher, caf::actor_cast<caf::actor>(there));
    must(first.wire->name_actor("end", linker));
    must(second.wire->name_actor("end", linked));
    auto linked_here = find(first, second, "end");
    auto linker_there = find(second, first, "end");
    must(ask<void>(linker, linked_here).get());
    find(first, second); // The link has arrived once this is answered.
    if (how == linkers_runtime_ends)
      first.wire.reset();
    else
      must(stop_actor(how == linker_quits ? linker : linked).get(20s));

    auto& listener = how == linked_quits ? here : there;
    auto wanted =
        caf::make_error(how == linkers_runtime_ends ? caf::exit_reason::remote_link_unreachable
                                                    : caf::exit_reason::user_shutdown);
    int heard = 0;
    auto hear = [&](const caf::actor& source, const caf::error& reason) {
      ++heard;
      EXPECT_EQ(source, how == linked_quits ? linked_here : linker_there);
      EXPECT_TRUE(reason == wanted);
    };
    listener->receive(
        hear, caf::after(20s) >> [] {});
    if (first.wire)
      find(first, second);
    must(ask<void>(how == linked_quits ? linker : linked, caf::get_atom_v).get(20s));
    listener->receive(
        hear, caf::after(0s) >> [] {});
    EXPECT_EQ(heard, 1) << "case " << how;
    must(stop_actor(linker).get(20s));
    must(stop_actor(linked).get(20s));
  }
}

TEST_F(routing, a_large_message_that_is_sent_just_before_the_end_arrives) {
  std::string large(65 << 20, 'x'); // More than a control message holds.
  large.back() = 'y';
  caf::scoped_actor self{second.system};
  must(second.wire->name_actor("self", caf::actor_cast<caf::actor>(self)));
  tell(find(first, second, "self"), large);
  first.wire.reset();
  bool is_equal = false;
  self->receive([&](const std::string& got) { is_equal = got == large; }, caf::after(20s) >> [] {});
  EXPECT_TRUE(is_equal);
}

TEST_F(routing, only_a_runtime_that_says_so_or_refuses_a_dial_has_gone) {
  auto remote = find(first, second);
  stop_actor(second.served);
  ASSERT_TRUE(end_of(remote).get(20s));
  EXPECT_FALSE(ask<int32_t>(remote, 1).get(20s).error().is_peer_gone);

  remote = find(first, third);
  third.wire.reset();
  ASSERT_TRUE(end_of(remote).get(20s));
  EXPECT_TRUE(ask<int32_t>(remote, 1).get(20s).error().is_peer_gone);
  EXPECT_TRUE(first.wire->find_actor(third.wire_address, "doubler").get().error().is_peer_gone);
}

} // namespace
} // namespace shardwire::test
