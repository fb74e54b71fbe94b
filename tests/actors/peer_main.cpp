// A process to kill: it prints its address, and serves a doubler and a tensor.

#include "actors/node.hpp"
#include "support/tensors.hpp"

int main() try {
  using namespace shardwire;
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
