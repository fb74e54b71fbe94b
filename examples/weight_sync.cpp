// Syncs weights from two trainer ranks to a generator, in three processes. Each trainer holds half
// of the rows of two F32 matrices. The generator holds both as one fused BF16 matrix, and fetches
// each new version into a staging copy while it keeps decoding. Run it with no arguments.

#include <iostream>
#include <thread>

#include "or_throw.hpp"
#include "shardwire/runtime/process_group.hpp"
#include "shardwire/runtime/shardwire.hpp"

namespace sw = shardwire;

constexpr int64_t side = 64;
constexpr int64_t trainer_ranks = 2;

[[noreturn]] void train(const sw::runtime& runtime, int64_t rank, const char* generator) {
  constexpr auto rows = side / trainer_ranks;
  sw::weights shards;
  for (const char* name : {"gate_proj", "up_proj"})
    shards.push_back(
        sw::weight::shard_at(name, or_throw(sw::allocate_shareable(sw::dtype::f32, {rows, side})),
                             {side, side}, {rank * rows, 0}));
  auto publisher = or_throw(runtime.make_publisher(shards, sw::publish_mode::zero_copy));
  // Send this rank's handle to the generator, which needs it to pull.
  sw::tell(or_throw(runtime.find_actor(or_throw(sw::peer_id::parse(generator)), "roll").get()),
           publisher.handle());
  for (int64_t step = 1;; ++step) {
    std::this_thread::sleep_for(std::chrono::milliseconds{50}); // Stands for forward and backward.
    // Readers read these tensors in place, so wait for them to finish before changing any.
    or_throw(publisher.retract().get());
    for (const auto& shard : shards) // Stands for the optimizer's step.
      std::fill_n(shard.memory.data<float>(), rows * side, static_cast<float>(step));
    or_throw(publisher.publish(step).get());
  }
}

using handles = std::vector<sw::publisher_handle>;

// An actor that collects the trainers' handles.
caf::behavior roll_call(caf::event_based_actor*, const sw::promise<handles>& complete) {
  return {[complete, seen = std::make_shared<handles>()](const sw::publisher_handle& one) {
    seen->push_back(one);
    if (seen->size() == trainer_ranks)
      complete.set(*seen);
  }};
}

// Stands for inference: it reads the last weight, and widens it from BF16.
float decode(const sw::view& matrix) {
  return std::bit_cast<float>(uint32_t{matrix.data<uint16_t>()[2 * side * side - 1]} << 16);
}

void generate(const sw::runtime& runtime, const handles& sources) {
  auto fused = or_throw(sw::view::allocate(sw::dtype::bf16, {2 * side, side}));
  // Each of the trainers' tensors goes to one half of the fused matrix.
  auto subscriber = or_throw(
      runtime.make_subscriber(sources, {{"gate_proj", or_throw(fused.slice(0, 0, side))},
                                        {"up_proj", or_throw(fused.slice(0, side, 2 * side))}}));
  auto version = or_throw(subscriber.pull().get());
  for (int update = 0; update < 3; ++update) {
    or_throw(subscriber.available(version).get());
    // `stage` leaves the live weights alone. They change only in `commit`.
    auto staged = subscriber.stage();
    std::cout << "version " << version << " has the weight " << decode(fused) << '\n';
    or_throw(staged.get());
    version = or_throw(subscriber.commit().get());
  }
}

void launch(caf::actor_system& system, const sw::runtime& runtime) {
  sw::promise<handles> sources;
  auto roll = system.spawn(roll_call, sources);
  or_throw(runtime.name_actor("roll", roll));
  std::vector<sw::process_spec> ranks;
  ranks.reserve(trainer_ranks);
  for (int64_t rank = 0; rank < trainer_ranks; ++rank)
    ranks.push_back({{"/proc/self/exe", std::to_string(rank), to_string(runtime.address())}});
  auto trainers = sw::process_group::launch(ranks, {});
  auto found = sources.get_future().get(std::chrono::seconds{trainers ? 30 : 0});
  sw::stop_actor(roll);
  auto running = or_throw(std::move(trainers));
  generate(runtime, or_throw(found));
}

int main(int argc, char** argv) try {
  caf::actor_system_config config;
  sw::configure(config);
  caf::actor_system system{config};
  sw::runtime runtime{system};
  if (argc > 2)
    train(runtime, std::stoi(argv[1]), argv[2]);
  launch(system, runtime);
} catch (const std::exception& problem) {
  std::cerr << problem.what() << '\n';
  return 1;
}
