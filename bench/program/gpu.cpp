// `shardwire bench gpu`: reads from another process on the same GPU, beside the driver's own
// copies.

#include <cstring>
#include <iostream>
#include <numeric>

#include "benchmarks.hpp"
#include "gpu_baseline.hpp"
#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/cli/mesh/mesh_commands.hpp"
#include "shardwire/cli/own_runtime.hpp"
#include "shardwire/runtime/mesh/join.hpp"
#include "shardwire/runtime/start_process.hpp"
#include "shardwire/transport/shm/shareable.hpp"

namespace shardwire {
namespace {

constexpr int rounds = 9;

std::span<uint64_t> words_of(const view& host) {
  return {host.data<uint64_t>(), static_cast<size_t>(host.geometry.elements())};
}

class counting_source {
public:
  explicit counting_source(const actor_context& context) : wire_(context.wire) {}

  /// Words that count up from 1: on the host, and on GPU 0.
  expected<std::vector<handle>> offer(int64_t words) {
    SHARDWIRE_TRY(host, allocate_shareable(dtype::u64, {words}));
    SHARDWIRE_TRY(gpu, allocate_on_gpu(0, dtype::u64, {words}));
    std::iota(words_of(host).begin(), words_of(host).end(), 1);
    SHARDWIRE_CHECK(wire_.convert(host, gpu).get());
    std::vector<handle> handles;
    for (const auto& one : {host, gpu}) {
      SHARDWIRE_TRY(opened, wire_.expose(one).get());
      handles.push_back(held_.emplace_back(opened).handle());
    }
    return handles;
  }

private:
  runtime_ref wire_;
  std::vector<buffer> held_;
};

struct gpu_trial {
  std::string key;
  std::string label;
  handle source;
  view target;
  std::byte* plain_target = nullptr;
  const std::byte* plain_source = nullptr;
};

expected<void> check_words(const runtime_ref& wire, const view& target, const view& scratch) {
  if (target.base != scratch.base)
    SHARDWIRE_CHECK(finish(wire.convert(target, scratch)));
  uint64_t next = 0;
  for (auto word : words_of(scratch))
    if (word != ++next)
      return fail(errc::io, "word {} arrived as {}; report this as a bug", next, word);
  return {};
}

expected<json> measure(const runtime_ref& wire, cuda::context home, const gpu_trial& one,
                       const view& scratch) {
  auto bytes = scratch.geometry.bytes();
  std::vector<double> ours;
  std::vector<double> plain;
  auto before = wire.statistics().gpu.bytes_by_route;
  for (int round = -1; round < rounds; ++round) {
    std::memset(scratch.data(), 0, bytes);
    if (one.target.base != scratch.base)
      SHARDWIRE_CHECK(finish(wire.convert(scratch, one.target)));
    auto start = std::chrono::steady_clock::now();
    SHARDWIRE_CHECK(wire.read(one.source, one.target).get());
    std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    SHARDWIRE_TRY(theirs, time_plain_gpu_copy(home, one.plain_target, one.plain_source, bytes));
    SHARDWIRE_CHECK(check_words(wire, one.target, scratch).and_then(check_interrupt));
    if (round >= 0) {
      ours.push_back(took.count());
      plain.push_back(theirs);
    }
  }
  std::string route;
  for (const auto& [name, moved] : wire.statistics().gpu.bytes_by_route)
    route += moved > before[name] ? (route.empty() ? "" : "+") + name : "";
  return json{{"route", route},
              {"gb_per_second", static_cast<double>(bytes) / median(ours) / 1e9},
              {"plain_gb_per_second", static_cast<double>(bytes) / median(plain) / 1e9},
              {"ratio", median(plain) / median(ours)}};
}

} // namespace

expected<void> run_bench_gpu_rank() {
  actor_types types;
  types.add<counting_source>("source").endpoint("offer", &counting_source::offer, "words");
  return serve_mesh(std::move(types));
}

expected<void> run_bench_gpu(const settings& options, bool as_json) {
  SHARDWIRE_TRY(home, cuda::primary_context(0));
  SHARDWIRE_TRY(facts, cuda::describe(0));
  auto words = std::min<int64_t>(facts.bytes / 16, int64_t{2} << 30) / 8;
  SHARDWIRE_TRY(wire, start_own_runtime(options));
  SHARDWIRE_TRY(
      procs, finish(spawn_procs(*wire, "ranks=1",
                                {.program = {own_program(), "bench-gpu-rank"}, .bind = "none"})));
  SHARDWIRE_TRY(actors, finish(procs.spawn("source", "source")));
  SHARDWIRE_TRY(sources,
                finish(actors.call_one("offer", words)).and_then(value_as<std::vector<handle>>));
  SHARDWIRE_TRY(host, view::allocate(dtype::u64, {words}));
  SHARDWIRE_TRY(gpu, allocate_on_gpu(0, dtype::u64, {words}));
  SHARDWIRE_TRY(first, cuda::allocate(home, 8 * words));
  SHARDWIRE_TRY(second, cuda::allocate(home, 8 * words));
  SHARDWIRE_TRY(pinned, finish(cuda::allocate_pinned(home, 8 * words)));

  json figures{{"gpu", facts.name}, {"bytes", 8 * words}};
  std::vector<std::vector<std::string>> rows{{"", "route", "GB/s", "cudaMemcpy", "ratio"}};
  for (const auto& one :
       {gpu_trial{"gpu_to_gpu", "GPU to GPU", sources[1], gpu, second.base, first.base},
        gpu_trial{"gpu_to_host", "GPU to host", sources[1], host, pinned.on_device, first.base},
        gpu_trial{"host_to_gpu", "host to GPU", sources[0], gpu, first.base, pinned.on_device}}) {
    SHARDWIRE_TRY(found, measure(*wire, home, one, host));
    rows.push_back({one.label, found["route"],
                    fmt::format("{:.1f}", found.value("gb_per_second", 0.0)),
                    fmt::format("{:.1f}", found.value("plain_gb_per_second", 0.0)),
                    fmt::format("{:.2f}x", found.value("ratio", 0.0))});
    figures[one.key] = found;
  }
  if (as_json) {
    std::cout << dump(figures) << '\n';
    return {};
  }
  std::cout << fmt::format("{}: verified reads of {} from another process, median of {}\n",
                           facts.name, format_bytes(8 * words), rounds);
  print_table(rows, "<<");
  return {};
}

} // namespace shardwire
