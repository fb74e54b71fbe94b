#include <fstream>
#include <iostream>

#include <caf/io/middleman.hpp>

#include "benchmarks.hpp"
#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/cli/mesh/mesh_commands.hpp"
#include "shardwire/cli/own_runtime.hpp"
#include "shardwire/runtime/hosted_runtime.hpp"
#include "shardwire/runtime/start_process.hpp"
#include "table_workload.hpp"

namespace shardwire {
namespace {

using clock = std::chrono::steady_clock;
using trial = std::function<expected<void>()>;

constexpr int sources = 4;
constexpr int64_t row_length = 1024;

class echo {
public:
  explicit echo(const actor_context& context)
      : system_(context.self->system()),
        wire_(context.wire),
        rank_(context.rank),
        ranks_(context.peers.size()) {}
  echo(const echo&) = delete;
  ~echo() { stop_actor(bare_); }

  int32_t back(int32_t value) const { return value; }

  /// The same service with CAF alone, on a loopback port.
  expected<int> publish_bare() {
    bare_ = system_.spawn([]() -> caf::behavior { return {[](int32_t value) { return value; }}; });
    auto port = system_.middleman().publish(bare_, 0, "127.0.0.1");
    if (!port)
      return unexpected{from_caf(port.error())};
    return *port;
  }

  int64_t keeper_pid() const { return ::getppid(); }

  /// Its share of the rows of a matrix, each from a publisher of its own.
  expected<std::vector<publisher_handle>> publish_rows(int64_t rows) {
    auto& group = publishers_[rows];
    std::vector<publisher_handle> handles;
    for (auto number = rank_; number < rows; number += ranks_) {
      SHARDWIRE_TRY(row, view::allocate(dtype::f32, {1, row_length}));
      SHARDWIRE_TRY(made, wire_.make_publisher(
                              weights{weight::shard_at("w", row, {rows, row_length}, {number, 0})},
                              publish_mode::zero_copy));
      handles.push_back(group.emplace_back(made).handle());
    }
    return publish_next(rows).map([&] { return handles; });
  }

  expected<void> publish_next(int64_t rows) {
    ++version_;
    for (const auto& one : publishers_[rows]) {
      SHARDWIRE_CHECK(one.retract().get());
      SHARDWIRE_CHECK(one.publish(version_).get());
    }
    return {};
  }

private:
  caf::actor_system& system_;
  runtime_ref wire_;
  int64_t rank_;
  int64_t ranks_;
  std::map<int64_t, std::vector<publisher>> publishers_; ///< By the rows of their matrix.
  int64_t version_ = 0;
  caf::actor bare_;
};

double seconds_since(clock::time_point start) {
  return std::chrono::duration<double>{clock::now() - start}.count();
}

std::string micros(double seconds) {
  return fmt::format("{:.0f} us", seconds * 1e6);
}

/// Returns once every rank has answered a call.
expected<actor_mesh> launch(const runtime_ref& wire, int ranks) {
  SHARDWIRE_TRY(procs, finish(spawn_procs(wire, fmt::format("ranks={}", ranks),
                                          {.program = {own_program(), "bench-rank"}})));
  SHARDWIRE_TRY(actors, finish(procs.spawn("echo", "echo")));
  SHARDWIRE_CHECK(finish(actors.call("back", 1)).and_then(&call_results::check));
  return actors;
}

/// Medians of trials that take turns, so that the machine's drift falls on all alike.
expected<std::vector<double>> compare(const std::vector<trial>& trials, int rounds, int per_round) {
  std::vector<std::vector<double>> seconds(trials.size());
  for (int round = -1; round < rounds; ++round)
    for (size_t which = 0; which < trials.size(); ++which)
      for (int i = 0; i < per_round; ++i) {
        auto start = clock::now();
        SHARDWIRE_CHECK(trials[which]().and_then(check_interrupt));
        if (round >= 0)
          seconds[which].push_back(seconds_since(start));
      }
  std::vector<double> medians;
  std::transform(seconds.begin(), seconds.end(), std::back_inserter(medians), median);
  return medians;
}

expected<void> measure_launch(const runtime_ref& wire, json& figures) {
  std::vector<double> seconds;
  for (int i = 0; i < 5; ++i) {
    auto start = clock::now();
    SHARDWIRE_TRY(actors, launch(wire, 48));
    seconds.push_back(seconds_since(start));
    SHARDWIRE_CHECK(finish(actors.procs().stop()));
  }
  figures["launch_48_seconds"] = median(seconds);
  return {};
}

double cpu_seconds(const dims& pids) {
  double sum = 0;
  for (auto pid : pids) {
    clockid_t counter{};
    timespec used{};
    if (::clock_getcpuclockid(static_cast<pid_t>(pid), &counter) == 0 &&
        ::clock_gettime(counter, &used) == 0)
      sum += static_cast<double>(used.tv_sec) + static_cast<double>(used.tv_nsec) / 1e9;
  }
  return sum;
}

expected<void> measure_rest(const runtime_ref& wire, json& figures) {
  SHARDWIRE_TRY(actors, launch(wire, 64));
  SHARDWIRE_TRY(keeper, finish(actors.choose("keeper_pid")));
  dims pids{::getpid(), keeper.get<int64_t>()};
  for (const auto& one : actors.procs().states())
    pids.push_back(one.pid);
  auto start = clock::now();
  auto before = cpu_seconds(pids);
  while (seconds_since(start) < 10 && check_interrupt())
    std::this_thread::sleep_for(std::chrono::milliseconds{250});
  figures["rest_64_core_share"] = (cpu_seconds(pids) - before) / seconds_since(start);
  int64_t largest = 0;
  for (auto pid : pids) {
    int64_t pages = 0;
    std::ifstream{fmt::format("/proc/{}/statm", pid)} >> pages >> pages;
    largest = std::max(largest, pages * ::getpagesize());
  }
  figures["rest_64_resident_bytes"] = largest;
  return finish(actors.procs().stop());
}

/// Asks every rank with CAF alone. It sets no timeout, which would cost a timer that our calls do
/// without.
expected<trial> bare_call(caf::actor_system& system, const actor_mesh& all) {
  SHARDWIRE_TRY(ports, finish(all.call("publish_bare")).and_then(&call_results::values<uint16_t>));
  std::vector<caf::actor> actors;
  for (auto port : ports) {
    auto found = system.middleman().remote_actor("127.0.0.1", port);
    if (!found)
      return unexpected{from_caf(found.error())};
    actors.push_back(*found);
  }
  return [actors, self = std::make_shared<caf::scoped_actor>(system)] {
    auto ask = [&](const caf::actor& one) {
      return compat::request(*self, one, caf::infinite, int32_t{1});
    };
    std::vector<decltype(ask(actors[0]))> pending;
    std::transform(actors.begin(), actors.end(), std::back_inserter(pending), ask);
    expected<void> outcome;
    for (auto& one : pending)
      std::move(one).receive(
          [](int32_t) {},
          [&](const caf::error& failure) { outcome = unexpected{from_caf(failure)}; });
    return outcome;
  };
}

expected<void> measure_call_one(hosted_runtime& host, json& figures) {
  SHARDWIRE_TRY(one, launch(host.wire, 1));
  SHARDWIRE_TRY(theirs, bare_call(host.system, one));
  auto ours = [&] { return one.call_one("back", 1).get().map([](const json&) {}); };
  SHARDWIRE_TRY(seconds, compare({ours, theirs}, 40, 200));
  figures["call_one_seconds"] = seconds[0];
  figures["bare_caf_seconds"] = seconds[1];
  return finish(one.procs().stop());
}

expected<void> measure_fan_out(hosted_runtime& host, json& figures) {
  std::vector<trial> trials;
  for (int ranks : {13, 128}) {
    SHARDWIRE_TRY(all, launch(host.wire, ranks));
    SHARDWIRE_TRY(bare, bare_call(host.system, all));
    trials.emplace_back(
        [all = all] { return all.call("back", 1).get().and_then(&call_results::check); });
    trials.push_back(bare);
  }
  // In runs, 13 processes stay in the caches and 128 cannot. In turns, neither do.
  for (auto [name, rounds, per_round] : {std::tuple{"in_runs", 12, 25}, {"in_turns", 200, 1}}) {
    SHARDWIRE_TRY(seconds, compare(trials, rounds, per_round));
    figures[name] = {{"call_13_seconds", seconds[0]},
                     {"bare_caf_13_seconds", seconds[1]},
                     {"call_128_seconds", seconds[2]},
                     {"bare_caf_128_seconds", seconds[3]}};
  }
  return {};
}

void print_fan_out(const json& figures) {
  std::vector<std::vector<std::string>> rows{{"", "13 ranks", "128 ranks", "ratio"}};
  for (auto [order, words] : {std::pair{"in_runs", "25 in a row"}, {"in_turns", "in turns"}})
    for (auto [key, what] : {std::pair{"call", "call"}, {"bare_caf", "bare CAF requests"}}) {
      double small = figures[order][fmt::format("{}_13_seconds", key)];
      double large = figures[order][fmt::format("{}_128_seconds", key)];
      rows.push_back({fmt::format("{}, {}", what, words), micros(small), micros(large),
                      fmt::format("{:.1f}x", large / small)});
    }
  print_table(rows);
}

expected<subscriber> subscribe_to_rows(const runtime_ref& wire, const actor_mesh& all,
                                       int64_t rows) {
  SHARDWIRE_TRY(by_rank, finish(all.call("publish_rows", rows))
                             .and_then(&call_results::values<std::vector<publisher_handle>>));
  std::vector<publisher_handle> handles;
  for (const auto& some : by_rank)
    handles.insert(handles.end(), some.begin(), some.end());
  SHARDWIRE_TRY(matrix, view::allocate(dtype::f32, {rows, row_length}));
  return wire.make_subscriber(handles, {{"w", matrix}});
}

/// Pulls of a new version from 128 and from 1,024 publishers, of which each process has eight.
expected<std::vector<double>> measure_many_publishers(const runtime_ref& wire) {
  std::vector<trial> trials;
  for (int rows : {128, 1024}) {
    SHARDWIRE_TRY(all, launch(wire, rows / 8));
    SHARDWIRE_TRY(reader, subscribe_to_rows(wire, all, rows));
    trials.emplace_back([all = all, rows] {
      return all.call("publish_next", rows).get().and_then(&call_results::check);
    });
    trials.emplace_back([in = reader] { return in.pull().get().map([](int64_t) {}); });
  }
  SHARDWIRE_TRY(seconds, compare(trials, 25, 1));
  return std::vector{seconds[1], seconds[3]};
}

} // namespace

expected<void> run_bench_rank() {
  actor_types types;
  types.add<echo>("echo")
      .endpoint("back", &echo::back, "value")
      .endpoint("publish_bare", &echo::publish_bare)
      .endpoint("publish_rows", &echo::publish_rows, "rows")
      .endpoint("publish_next", &echo::publish_next, "rows")
      .endpoint("keeper_pid", &echo::keeper_pid);
  add_table_trainer(types);
  return serve_mesh(std::move(types));
}

expected<void> run_bench_pull(const settings& options, bool as_json) {
  hosted_runtime host{options};
  SHARDWIRE_TRY(all, launch(host.wire, sources));
  SHARDWIRE_TRY(one, launch(host.wire, 1));
  SHARDWIRE_TRY(round_trip, bare_call(host.system, one));
  SHARDWIRE_TRY(reader, subscribe_to_rows(host.wire, all, sources));
  auto pull = [in = reader] { return in.pull().get().map([](int64_t) {}); };
  SHARDWIRE_TRY(seconds, compare({pull, round_trip}, 20, 100));
  SHARDWIRE_TRY(many, measure_many_publishers(host.wire));
  if (as_json)
    std::cout << dump({{"pull_seconds", seconds[0]},
                       {"bare_caf_seconds", seconds[1]},
                       {"from_128_seconds", many[0]},
                       {"from_1024_seconds", many[1]}})
              << '\n';
  else
    print_table({{"", "measured", "ratio"},
                 {"bare CAF request", micros(seconds[1])},
                 {"a pull that finds nothing new at 4 sources", micros(seconds[0]),
                  fmt::format("{:.2f}x", seconds[0] / seconds[1])},
                 {"a pull from 128 publishers", micros(many[0])},
                 {"a pull from 1,024 publishers", micros(many[1]),
                  fmt::format("{:.1f}x", many[1] / many[0])}});
  return {};
}

expected<void> run_bench_mesh(const settings& options, bool as_json) {
  hosted_runtime host{options};
  json figures;
  SHARDWIRE_CHECK(measure_launch(host.wire, figures));
  SHARDWIRE_CHECK(measure_rest(host.wire, figures));
  SHARDWIRE_CHECK(measure_call_one(host, figures));
  SHARDWIRE_CHECK(measure_fan_out(host, figures));
  if (as_json) {
    std::cout << dump(figures) << '\n';
    return {};
  }
  auto of = [&](const char* key) { return figures[key].get<double>(); };
  print_table(
      {{"", "measured", "ratio"},
       {"launch 48 ranks, until all have answered",
        fmt::format("{:.2f} s", of("launch_48_seconds"))},
       {"64 ranks at rest: share of one core",
        fmt::format("{:.2f}%", of("rest_64_core_share") * 100)},
       {"64 ranks at rest: largest process", format_bytes(figures["rest_64_resident_bytes"])},
       {"bare CAF request", micros(of("bare_caf_seconds"))},
       {"call_one", micros(of("call_one_seconds")),
        fmt::format("{:.2f}x", of("call_one_seconds") / of("bare_caf_seconds"))}});
  std::cout << '\n';
  print_fan_out(figures);
  return {};
}

} // namespace shardwire
