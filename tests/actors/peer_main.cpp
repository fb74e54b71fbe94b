// A process to kill: it prints its address, and serves a doubler and a tensor. With an address as
// its argument, it gives the doubler there an actor to keep, and returns from `main`.

#include "actors/node.hpp"
#include "support/tensors.hpp"

int main(int argc, char** argv) try {
  using namespace shardwire;
  if (argc > 1) {
    test::configured config;
    caf::actor_system system{config};
    runtime wire{system, {.token = "actors"}};
    auto keeper = test::must(wire.find_actor(test::must(peer_id::parse(argv[1])), "doubler").get());
    test::must(wire.name_actor("named", system.spawn(test::doubler)));
    test::must(ask<void>(keeper, caf::put_atom_v, system.spawn(test::doubler)).get());
    return 0;
  }
  test::node own;
  auto buffers = test::must(own.wire->spawn_buffer_actor());
  auto tensor = test::filled(test::must(view::allocate(dtype::f32, {4, 4})), 1);
  test::must(ask<void>(buffers, caf::put_atom_v, held_tensors{{"w", tensor}}).get());
  test::must(own.wire->name_actor("buffers", buffers));
  std::cout << to_string(own.wire->address()) << std::endl;
  ::pause();
} catch (const std::exception& problem) {
  std::cerr << problem.what() << '\n';
  return 1;
}
