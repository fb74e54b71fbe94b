// The program that the mesh tests launch. With the argument "report", rank 0 moves a tensor between
// the first and last ranks, prints what it found, and ends the mesh. With "settings", it joins
// no mesh, and prints its GPU and its address.

#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <iostream>
#include <thread>

#include "shardwire/base/fail.hpp"
#include "shardwire/runtime/hosted_runtime.hpp"
#include "shardwire/runtime/keeper/binding.hpp"
#include "shardwire/runtime/mesh/mesh_host.hpp"

namespace shardwire {
namespace {

using seconds = std::chrono::duration<double>;

class probe {
public:
  probe(actor_context context, json arguments)
      : context_(std::move(context)), arguments_(std::move(arguments)) {
    if (member(arguments_, "fails_on") == context_.rank)
      throw std::runtime_error{"not on this rank"};
    if (arguments_.contains("dies")) {
      std::this_thread::sleep_for(std::chrono::milliseconds{200});
      ::_exit(9);
    }
  }

  json who() const {
    return {{"rank", context_.rank},
            {"coordinates", context_.coordinates()},
            {"process", context_.process_rank},
            {"generation", context_.generation},
            {"arguments", arguments_},
            {"cpus", allowed_cpus()}};
  }

  /// As the CUDA runtime has it, which takes GPU 0 on a thread with no context.
  int gpu() const {
    auto* driver = ::dlopen("libcuda.so.1", RTLD_NOW);
    void* context = nullptr;
    int index = 0;
    reinterpret_cast<int (*)(void**)>(::dlsym(driver, "cuCtxGetCurrent"))(&context);
    if (context != nullptr)
      reinterpret_cast<int (*)(int*)>(::dlsym(driver, "cuCtxGetDevice"))(&index);
    return index;
  }

  int64_t rank() const { return context_.rank; }
  json echo(json value) const { return value; }
  std::string bulk(size_t bytes) const { return std::string(bytes, 'x'); }
  double scale(double lr, std::optional<uint8_t> steps) const { return lr * steps.value_or(1); }
  void note(const std::string& sender, int64_t number) { notes_[sender].push_back(number); }
  std::map<std::string, dims> notes() const { return notes_; }

  int64_t spin(double time) const {
    for (auto start = std::chrono::steady_clock::now();
         std::chrono::steady_clock::now() - start < seconds{time};) {
    }
    return context_.rank;
  }

  /// Blocks the actor until the file is there.
  int64_t wait_for(const std::string& file) const {
    while (::access(file.c_str(), F_OK) != 0)
      std::this_thread::sleep_for(std::chrono::milliseconds{5});
    return context_.rank;
  }

  void say(const std::string& text, int64_t times) const {
    while (times-- > 0)
      std::cout << text << '\n';
  }

  void raise(const std::string& text) const { throw std::runtime_error{text}; }
  void exit(int status) const { ::_exit(status); }

  void crash(const std::string& text) const {
    std::thread{[&] { throw std::runtime_error{text}; }}.join();
  }

  future<json> pass_on(const actor_mesh& to, const std::string& endpoint, const json& arguments) {
    return to.call_one(endpoint, arguments);
  }

  future<dims> ask_peers() const {
    return context_.peers.call("rank").then(
        [](const call_results& all) { return all.values<int64_t>(); });
  }

private:
  actor_context context_;
  json arguments_;
  std::map<std::string, dims> notes_;
};

constexpr int64_t weight_count = 1 << 16;

/// Repeats a step on a thread of its own.
std::jthread repeat(std::function<void()> step) {
  return std::jthread{[step = std::move(step)](const std::stop_token& ending) {
    for (; !ending.stop_requested(); std::this_thread::sleep_for(std::chrono::milliseconds{20}))
      step();
  }};
}

class trainer {
public:
  explicit trainer(const actor_context& context)
      : memory_(allocate_shareable(dtype::f32, {weight_count}).value()),
        publisher_(
            context.wire.make_publisher(weights{{"w", memory_}}, publish_mode::snapshot).value()) {}

  publisher_handle source() const { return publisher_.handle(); }

  expected<int64_t> step() {
    std::fill_n(memory_.data<float>(), weight_count, static_cast<float>(++version_));
    return publisher_.publish(version_).get().map([&] { return version_; });
  }

  void run() {
    runner_ = repeat([this] { static_cast<void>(step()); });
  }

private:
  view memory_;
  publisher publisher_;
  int64_t version_ = 0;
  std::jthread runner_;
};

class generator {
public:
  explicit generator(const actor_context& context) : wire_(context.wire) {}

  expected<float> pull(const publisher_handle& source) {
    SHARDWIRE_TRY(made, wire_.make_subscriber({source}, {{"w", memory_}}));
    SHARDWIRE_CHECK(subscriber_.emplace(made).pull().get());
    return memory_.data<float>()[weight_count - 1];
  }

  void run() {
    runner_ =
        repeat([this] { static_cast<void>(subscriber_->pull().get(std::chrono::seconds{1})); });
  }

private:
  runtime_ref wire_;
  view memory_ = view::allocate(dtype::f32, {weight_count}).value();
  std::optional<subscriber> subscriber_;
  std::jthread runner_;
};

using adder = caf::typed_actor<compat::signature<int64_t, int64_t>>;

actor_types all_types() {
  actor_types types;
  types.add_actor("adder", [](const actor_context& context, const json& arguments) {
    return context.self->system().spawn(
        [addend = context.rank + arguments.get<int64_t>()]() -> adder::behavior_type {
          return {[addend](int64_t value) { return value + addend; }};
        });
  });
  types.add<probe>("probe")
      .endpoint("who", &probe::who)
      .endpoint("gpu", &probe::gpu)
      .endpoint("rank", &probe::rank)
      .endpoint("echo", &probe::echo, "value")
      .endpoint("bulk", &probe::bulk, "bytes")
      .endpoint("scale", &probe::scale, "lr", "steps")
      .endpoint("note", &probe::note, "sender", "number")
      .endpoint("notes", &probe::notes)
      .endpoint("spin", &probe::spin, "seconds")
      .endpoint("wait_for", &probe::wait_for, "file")
      .endpoint("say", &probe::say, "text", "times")
      .endpoint("raise", &probe::raise, "text")
      .endpoint("exit", &probe::exit, "status")
      .endpoint("crash", &probe::crash, "text")
      .endpoint("pass_on", &probe::pass_on, "to", "endpoint", "arguments")
      .endpoint("ask_peers", &probe::ask_peers);
  types.add<trainer>("trainer")
      .endpoint("source", &trainer::source)
      .endpoint("step", &trainer::step)
      .endpoint("run", &trainer::run);
  types.add<generator>("generator")
      .endpoint("pull", &generator::pull, "source")
      .endpoint("run", &generator::run);
  return types;
}

expected<void> report(const proc_mesh& procs) {
  SHARDWIRE_TRY(probes, procs.spawn("probe", "probe").get());
  SHARDWIRE_TRY(ranks, probes.call("rank").get().and_then(&call_results::values<int64_t>));
  SHARDWIRE_TRY(tensors, procs.flatten("all")->spawn("tensors", "tensors").get());
  SHARDWIRE_TRY(made, tensors.slice("all", 0)->call_one("create", {"w", dims{100}}).get());
  SHARDWIRE_TRY(sum, tensors.slice("all", -1)->call_one("sum", made).get());
  std::cout << "report " + dump({{"mesh", procs.shape()}, {"ranks", ranks}, {"sum", sum}}) + '\n'
            << std::flush;
  return procs.stop().get();
}

expected<void> join_and_report() {
  SHARDWIRE_TRY(chosen, mesh_settings());
  hosted_runtime host{chosen};
  SHARDWIRE_TRY(joined,
                join_mesh(host.wire, all_types(), {.timeout = std::chrono::seconds{60}}).get());
  return joined.rank == 0
             ? joined.procs.ready().get().and_then([&] { return report(joined.procs); })
             : joined.ended.get();
}

expected<void> report_settings() {
  hosted_runtime::quiet_config config;
  caf::actor_system system{config};
  runtime wire{system};
  SHARDWIRE_TRY(host, wire.meshes());
  json found{{"nics_near", host->options.nics_near}, {"address", wire.address()}};
  std::cout << "settings " + dump(found) + '\n' << std::flush;
  return {};
}

} // namespace
} // namespace shardwire

// NOLINTNEXTLINE(bugprone-exception-escape): tests read what an uncaught one leaves behind.
int main(int argc, char** argv) {
  using namespace shardwire;
  auto outcome = argc == 1                                 ? serve_mesh(all_types())
                 : argv[1] == std::string_view{"settings"} ? report_settings()
                                                           : join_and_report();
  if (!outcome)
    std::cerr << to_string(outcome.error()) << '\n';
  return outcome ? 0 : 1;
}
