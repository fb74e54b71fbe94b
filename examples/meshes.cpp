// Launches a mesh of four processes, spawns an actor in each, calls them, and recovers from a
// crash. Run it with no arguments: it starts copies of itself as the ranks. A launcher can also
// start the ranks, which you can then call from `shardwire repl demo`:
//
//   shardwire launch --mesh dp=2,tp=2 --name demo --detach -- build/bin/meshes

#include <iostream>

#include "or_throw.hpp"
#include "shardwire/runtime/shardwire.hpp"

namespace sw = shardwire;

// An actor is a plain class. Each rank has one object of it.
class trainer {
public:
  explicit trainer(const sw::actor_context& context) : loss_(1.0 + double(context.rank)) {}

  double step(double lr) {
    std::cout << "stepping\n";
    return loss_ *= 1 - lr;
  }

  void crash() const { std::abort(); }

private:
  double loss_;
};

void print_losses(const sw::actor_mesh& trainers) {
  auto results = or_throw(trainers.call("step", {{"lr", 0.5}}).get());
  for (const auto& one : results.by_rank)
    std::cout << (one ? "loss " + one->dump() : to_string(one.error())) << '\n';
}

void drive(const sw::runtime& runtime) {
  auto procs = or_throw(sw::spawn_procs(runtime, "dp=2,tp=2").get());
  auto trainers = or_throw(procs.spawn("trainer", "trainer").get());
  print_losses(trainers);

  // Crash one rank. The call fails with the reason, and the other ranks still answer.
  auto victim = or_throw(trainers.slice("dp=1,tp=0"));
  std::cout << to_string(victim.call_one("crash").get().error()) << '\n';
  print_losses(or_throw(trainers.slice("dp", 0)));

  // The new process constructs its actor again, so its loss starts over.
  or_throw(victim.procs().respawn().get());
  print_losses(trainers);
  or_throw(procs.stop().get());
}

int main() try {
  // A rank declares what it can host, and serves calls until it is stopped.
  if (sw::was_spawned()) {
    sw::actor_types types;
    types.add<trainer>("trainer")
        .endpoint("step", &trainer::step, "lr")
        .endpoint("crash", &trainer::crash);
    or_throw(sw::serve_mesh(types));
    return 0;
  }
  caf::actor_system_config config;
  sw::configure(config);
  caf::actor_system system{config};
  drive(sw::runtime{system});
} catch (const std::exception& problem) {
  std::cerr << problem.what() << '\n';
  return 1;
}
