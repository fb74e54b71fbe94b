// The manual's C++ blocks, each with what it leaves to the reader.

#include "shardwire/runtime/shardwire.hpp"
#include "shardwire/services/messages.hpp"
#include "shardwire/tensor/io/safetensors.hpp"
#include "support/scoped_variable.hpp"
#include "support/temp_folder.hpp"
#include "support/tensors.hpp"

namespace sw = shardwire;

namespace shardwire::test {
namespace {

view random_tensor(uint64_t seed) {
  return filled(must(view::allocate(dtype::u8, {4, 8})), seed);
}

TEST(manual, a_buffer_is_read) {
  auto weights = random_tensor(1);
  auto destination = random_tensor(2);
#include "recipe-1.inc"
#include "recipe-2.inc"
  EXPECT_EQ(must(report).useful_bytes, 32);
  EXPECT_EQ(elements_of(destination), elements_of(weights));
}

TEST(manual, a_write_notifies) {
  auto inbox = random_tensor(1);
  auto tensor = random_tensor(2);
#include "recipe-1.inc"
  promise<uint64_t> tag;
  auto self = system.spawn([tag]() -> caf::behavior {
    return {[tag](const write_notice& notice) { tag.set(notice.tag); }};
  });
#include "recipe-9.inc"
  EXPECT_EQ(must(tag.get_future().get(std::chrono::seconds{20})), 7);
  EXPECT_EQ(elements_of(inbox), elements_of(tensor));
  stop_actor(self);
}

TEST(manual, an_actor_is_found_by_name) {
#include "recipe-1.inc"
  auto actor = system.spawn([]() -> caf::behavior { return {[](int32_t x) { return x + 1; }}; });
  auto address = runtime.address();
#include "recipe-3.inc"
  EXPECT_EQ(must(ask<int32_t>(must(trainer), 1).get()), 2);
  stop_actor(actor);
}

TEST(manual, buffer_actors_are_resharded) {
  auto whole = filled(must(view::allocate(dtype::u8, {8, 6})), 1);
  auto memory = must(view::allocate(dtype::u8, {8, 3}));
#include "recipe-1.inc"
  const std::vector buffer_actors{must(runtime.spawn_buffer_actor())};
  must(ask<void>(buffer_actors[0], caf::put_atom_v, held_tensors{{"w", whole}}).get());
#include "recipe-8.inc"
  EXPECT_EQ(must(report).useful_bytes, 24);
  EXPECT_EQ(elements_of(memory), elements_of(must(whole.block({0, 2}, {8, 3}))));
}

TEST(manual, a_subscriber_is_asked_as_an_actor) {
  const weights offered{{"w", random_tensor(1)}};
#include "recipe-1.inc"
  auto publisher = must(runtime.make_publisher(offered, publish_mode::snapshot));
  must(publisher.publish(7).get());
  auto subscriber = must(runtime.make_subscriber({publisher.handle()}, {{"w", random_tensor(2)}}));
#include "recipe-5.inc"
  EXPECT_EQ(must(version), 7);
}

TEST(manual, weights_are_published_and_pulled) {
  const weights shards{{"w", random_tensor(1)}};
  const weights live_weights{{"w", random_tensor(2)}};
  const int64_t step = 3;
  std::vector<publisher_handle> handles;
  auto send_somehow = [&](const publisher_handle& one) { handles.push_back(one); };
#include "recipe-1.inc"
#include "recipe-4.inc"
  EXPECT_EQ(must(version), step);
  EXPECT_EQ(elements_of(live_weights[0].memory), elements_of(shards[0].memory));
}

TEST(manual, weights_are_streamed) {
  const weights offered{{"w", random_tensor(1)}, {"critic.w", random_tensor(2)}};
  std::map<std::string, std::string> loaded;
  auto load = [&](const std::string& name, const view& one) { loaded[name] = elements_of(one); };
#include "recipe-1.inc"
  auto publisher = must(runtime.make_publisher(offered, publish_mode::snapshot));
  must(publisher.publish(1).get());
  const std::vector handles{publisher.handle()};
#include "recipe-7.inc"
  EXPECT_EQ(loaded, (decltype(loaded){{"w", elements_of(offered[0].memory)}}));
}

TEST(manual, a_checkpoint_is_pulled) {
  temp_folder folder;
  auto path = folder.path() / "model.safetensors";
  const std::vector<named_view> stored{{"w", random_tensor(1)}};
  must(write_safetensors(path, stored));
  const weights live_weights{{"w", random_tensor(2)}};
#include "recipe-1.inc"
#include "recipe-6.inc"
  EXPECT_EQ(must(version), 0);
  EXPECT_EQ(elements_of(live_weights[0].memory), elements_of(stored[0].tensor));
}

/// The first release's manual showed these calls, so they must compile. tests/cuda runs them.
[[maybe_unused]] void use_a_gpu(const runtime_ref& runtime, const publisher& publisher,
                                const handle& peers_handle, void* device_pointer,
                                const std::shared_ptr<void>& owner, void* stream) {
  auto weights = sw::view::dense(device_pointer, sw::dtype::bf16, {4096, 4096}, owner);
  weights.device = {sw::device_kind::cuda, 0};
  auto exposed = runtime.expose(weights, {.stream = {stream}});
  auto moved = runtime.read(peers_handle, weights, {.stream = {stream}});
  publisher.publish(7, {}, {stream});
}

struct trainer {
  double step(double lr) { return loss *= 1 - lr; }

  double loss = 1;
};

/// As the block has it, this is also the whole of a rank's `main`.
int use_a_mesh(std::vector<double>& found) {
#include "recipe-1.inc"
#include "recipe-10.inc"
  found = must(losses);
  must(procs.stop().get());
  return 0;
}

TEST(manual, a_mesh_is_called) {
  temp_folder folder;
  scoped_variable state{"XDG_STATE_HOME", folder.path()};
  scoped_variable program{"SHARDWIRE_PROGRAM", SHARDWIRE_TEST_PROGRAM};
  std::vector<double> losses;
  use_a_mesh(losses);
  EXPECT_EQ(losses, std::vector(4, 0.9));
}

} // namespace
} // namespace shardwire::test

int main(int argc, char** argv) try {
  if (std::vector<double> none; sw::was_spawned())
    return sw::test::use_a_mesh(none);
  ::testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
} catch (const std::exception& problem) {
  std::cerr << problem.what() << '\n';
  return 1;
}
