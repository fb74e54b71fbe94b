#include <semaphore>

#include "actors/node.hpp"
#include "shardwire/services/messages.hpp"
#include "support/tensors.hpp"

namespace shardwire::test {

namespace {

using namespace std::chrono_literals;

/// What an application's actor would get, by CAF's own typed `request`.
template <class Reply, class Handle, class Message>
expected<Reply> request(node& from, const Handle& to, Message message) {
  caf::scoped_actor self{from.system};
  expected<Reply> outcome;
  compat::request(self, to, 20s, std::move(message))
      .receive([&](Reply said) { outcome = std::move(said); },
               [&](const caf::error& why) { outcome = unexpected{from_caf(why)}; });
  return outcome;
}

template <class Handle>
Handle from_afar(node& finder, node& owner, const std::string& name, const Handle& actor) {
  must(owner.wire->name_actor(name, actor));
  return must(finder.wire->find_actor<Handle>(owner.wire_address, name).get());
}

view matrix(uint64_t seed) {
  return filled(must(view::allocate(dtype::i32, {8, 6})), seed);
}

TEST(typed_actors, a_third_process_drives_a_publisher_and_a_subscriber_by_messages) {
  node trainer;
  node generator;
  node driver;
  auto source = matrix(1);
  auto live = matrix(2);
  auto out = must(trainer.wire->make_publisher(weights{{"w", source}}, publish_mode::zero_copy));
  auto in = must(generator.wire->make_subscriber({out.handle()}, {{"w", live}}));
  auto publishing = from_afar(driver, trainer, "out", actor_of(out));
  auto pulling = from_afar(driver, generator, "in", actor_of(in));

  must(request<caf::ok_atom>(driver, publishing, sync::publish_version{4}));
  EXPECT_EQ(must(request<int64_t>(driver, pulling, sync::pull_version{})), 4);
  EXPECT_EQ(elements_of(live), elements_of(source));

  auto before = elements_of(live);
  must(request<caf::ok_atom>(driver, publishing, sync::retract_version{}));
  filled(source, 3);
  must(request<caf::ok_atom>(driver, publishing, sync::publish_version{5}));
  EXPECT_EQ(must(request<int64_t>(driver, pulling, sync::pull_version{5, true})), 5);
  EXPECT_EQ(elements_of(live), before);
  EXPECT_EQ(must(request<int64_t>(driver, pulling, sync::commit_stage{})), 5);
  EXPECT_EQ(elements_of(live), elements_of(source));
  EXPECT_TRUE(fails_with(request<int64_t>(driver, pulling, sync::pull_version{4}),
                         errc::version_gone, "latest is 5"));

  promise<void> monitored;
  publishing->attach_functor([monitored] { monitored.set({}); });
  must(out.close().get());
  must(monitored.get_future().get(20s));
  EXPECT_FALSE(actor_of(out));
}

TEST(typed_actors, stray_messages_do_no_harm_and_a_kill_waits_for_quiet_memory) {
  node own;
  auto out = must(own.wire->make_publisher(weights{{"w", matrix(1)}}, publish_mode::snapshot));
  must(out.publish(1).get());
  promise<void> has_begun;
  std::binary_semaphore gate{0};
  auto hook = [&](int64_t) {
    has_begun.set({});
    gate.acquire();
    return expected<void>{};
  };
  auto in = must(own.wire->make_subscriber({out.handle()}, {{"w", matrix(2)}}, {.hook = hook}));
  tell(actor_of(out), caf::make_error(caf::sec::unexpected_message));
  tell(actor_of(out), 3.5);
  EXPECT_FALSE(ask<void>(actor_of(out), 3.5).get(20s));
  auto pull = in.pull();
  EXPECT_TRUE(has_begun.get_future().wait_for(20s));

  tell(actor_of(in), caf::exit_msg{{}, caf::exit_reason::kill});
  auto closed = in.close();
  EXPECT_FALSE(closed.wait_for(100ms));
  gate.release();
  must(closed.get(20s));
  EXPECT_TRUE(fails_with(pull.get(), errc::cancelled, "told to exit"));
}

TEST(typed_actors, a_volume_answers_requests) {
  node host;
  node client;
  auto volume = must(host.wire->make_volume(1 << 20));
  auto values = must(client.wire->open_store({{volume.handle()}}));
  must(values.put("w", matrix(1)).get());
  auto remote = from_afar(client, host, "volume", actor_of(volume));
  EXPECT_TRUE(must(request<bool>(client, remote, storage::has_key{.key = "w"})));
  EXPECT_FALSE(must(request<bool>(client, remote, storage::has_key{.key = "v"})));
}

TEST(typed_actors, a_message_prints_its_fields) {
  node own;
  auto text = to_string(caf::make_message(sync::pull_version{4711, true}));
  EXPECT_NE(text.find("4711"), std::string::npos) << text;
  EXPECT_NE(text.find("pull_version"), std::string::npos) << text;
}

} // namespace

} // namespace shardwire::test
