// Two actors in two processes. The owner answers a request with a handle to its tensor, and the
// reader uses the handle to read half of the columns, without another message to the owning actor.
// Run it with no arguments: it starts a copy of itself as the reader.

#include <iostream>
#include <numeric>

#include "or_throw.hpp"
#include "shardwire/runtime/process_group.hpp"
#include "shardwire/runtime/shardwire.hpp"

namespace sw = shardwire;

// The handle is valid for as long as the buffer lives, so the actor keeps the buffer.
caf::behavior owner(caf::event_based_actor*, const sw::buffer& weights) {
  return {[weights](caf::get_atom) { return weights.handle(); }};
}

caf::behavior reader(caf::event_based_actor* self, const sw::runtime_ref& runtime,
                     const sw::view& target) {
  return {[=](const sw::handle& weights) {
    // Read columns 2 and 3. `respond` answers when the read is done, and does not block the actor.
    return sw::respond(self, runtime.read(weights.slice(1, 2, 4).value(), target));
  }};
}

int run_reader(caf::actor_system& system, const sw::runtime& runtime, const char* address) {
  auto remote = or_throw(runtime.find_actor(or_throw(sw::peer_id::parse(address)), "owner").get());
  auto weights = or_throw(sw::ask<sw::handle>(remote, caf::get_atom_v).get());
  auto target = or_throw(sw::view::allocate(sw::dtype::f32, {2, 2}));
  auto local = system.spawn(reader, runtime.ref(), target);
  auto report = or_throw(sw::ask<sw::transfer_report>(local, weights).get());
  std::cout << "read";
  for (float value : std::span{target.data<float>(), 4})
    std::cout << ' ' << value;
  std::cout << " over " << report.bytes_by_transport.begin()->first << '\n';
  return 0;
}

int run_owner(caf::actor_system& system, const sw::runtime& runtime) {
  auto tensor = or_throw(sw::allocate_shareable(sw::dtype::f32, {2, 4}));
  std::iota(tensor.data<float>(), tensor.data<float>() + 8, 0.0F);
  auto actor = system.spawn(owner, or_throw(runtime.expose(tensor).get()));
  // The name lets another process find this actor, given the address of this runtime.
  or_throw(runtime.name_actor("owner", actor));
  sw::promise<int> status;
  auto child = or_throw(sw::process_group::launch(
      {{{"/proc/self/exe", to_string(runtime.address())}}},
      [status](const sw::process_exit& ended) { status.set(ended.status == 0 ? 0 : 1); }));
  int result = or_throw(status.get_future().get());
  sw::stop_actor(actor);
  return result;
}

int main(int argc, char** argv) try {
  caf::actor_system_config config;
  sw::configure(config);
  caf::actor_system system{config};
  sw::runtime runtime{system};
  return argc > 1 ? run_reader(system, runtime, argv[1]) : run_owner(system, runtime);
} catch (const std::exception& problem) {
  std::cerr << problem.what() << '\n';
  return 1;
}
