// `shardwire bench digest`: digests beside `memcpy` of as many bytes on the same threads.

#include <cstring>
#include <iostream>
#include <numeric>

#include "benchmarks.hpp"
#include "kernel_timing.hpp"
#include "shardwire/base/async/tasks.hpp"
#include "shardwire/base/encoding/json.hpp"
#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/net/auth/token.hpp"
#include "shardwire/transport/device/background_digest.hpp"
#include "shardwire/transport/engine/engine_core.hpp"
#include "shardwire/transport/shm/shareable.hpp"

namespace shardwire {
namespace {

constexpr int64_t digested_bytes = 512 << 20;
constexpr int digest_rounds = 7;

struct digest_bench {
  /// A column shard, with rows of `row_bytes`, of a matrix that is `shards` times as wide.
  digest_part matrix(dtype type, int64_t row_bytes, int64_t shards = 1) const {
    dims shape{digested_bytes / row_bytes, row_bytes / size_of(type)};
    return digest_part::of(source.with(geometry::dense(type, shape)), {shape[0], shape[1] * shards},
                           {0, shape[1] * (shards - 1)});
  }

  std::vector<std::pair<std::string, digest_part>> full_cases() const {
    constexpr int64_t row = 8192;
    auto cast = [](digest_part part) {
      part.type = dtype::bf16;
      return part;
    };
    auto turned = [&](dtype type) {
      auto memory = *matrix(type, row).memory.transpose(0, 1);
      return digest_part::of(memory, memory.geometry.shape, {0, 0});
    };
    auto with_gaps = matrix(dtype::bf16, row);
    with_gaps.memory = *with_gaps.memory.slice(1, 0, 512);
    return {{"bf16", matrix(dtype::bf16, row)},
            {"f32", matrix(dtype::f32, row)},
            {"fp8", matrix(dtype::f8_e4m3, row)},
            {"i64", matrix(dtype::i64, row)},
            {"f32 as bf16", cast(matrix(dtype::f32, row))},
            {"bf16, rows of 1 KiB", matrix(dtype::bf16, 1024, 8)},
            {"bf16, rows of 128 B", matrix(dtype::bf16, 128, 8)},
            {"bf16, rows of 1 KiB with gaps", with_gaps},
            {"f32 as bf16, rows of 1 KiB", cast(matrix(dtype::f32, 1024, 8))},
            {"bf16, transposed", turned(dtype::bf16)},
            {"f32, transposed", turned(dtype::f32)},
            {"fp8, transposed", turned(dtype::f8_e4m3)}};
  }

  expected<json> measure_full(const std::string& name, const digest_part& part) const {
    auto parts = std::make_shared<const std::vector<digest_part>>(1, part);
    auto bytes = part.memory.geometry.bytes();
    stopwatch ours;
    stopwatch plain;
    for (int round = 0; round < digest_rounds; ++round) {
      SHARDWIRE_CHECK(
          plain.time([&] { return copy_on_threads(own, source, target, digested_bytes); }));
      SHARDWIRE_CHECK(ours.time([&] { return digest_in_background(own, parts); }));
    }
    auto share = static_cast<double>(bytes) / digested_bytes;
    return json{{"case", name},
                {"gb_per_second", static_cast<double>(bytes) / ours.seconds() / 1e9},
                {"memcpy_gb_per_second", digested_bytes / plain.seconds() / 1e9},
                {"ratio", share * plain.seconds() / ours.seconds()},
                {"ratio_by_cpu_time", share * plain.cpu_seconds() / ours.cpu_seconds()}};
  }

  expected<json> measure_sampled(int64_t count, int64_t samples) const {
    auto parts = std::make_shared<std::vector<digest_part>>();
    auto all = matrix(dtype::bf16, 1024).memory;
    auto rows = all.geometry.shape[0] / count;
    for (int64_t i = 0; i < count; ++i) {
      SHARDWIRE_TRY(shard, all.slice(0, i * rows, (i + 1) * rows));
      parts->emplace_back(digest_part::of(shard, {rows, 4096}, {0, 512})).samples = samples;
    }
    stopwatch ours;
    for (int round = 0; round < digest_rounds; ++round) {
      SHARDWIRE_CHECK(copy_on_threads(own, source, target, digested_bytes)
                          .get()); // Empties the caches, as a pull does.
      SHARDWIRE_CHECK(ours.time([&] { return digest_in_background(own, parts, round); }));
    }
    return json{{"parts", count},
                {"samples_each", samples},
                {"seconds", ours.seconds()},
                {"cpu_seconds", ours.cpu_seconds()}};
  }

  engine& own;
  view source;
  view target;
};

void print_digest_figures(const json& figures) {
  std::cout << fmt::format("Digests of {} on {} threads, median of {} interleaved runs\n",
                           format_bytes(digested_bytes), dump(figures["threads"]), digest_rounds);
  std::vector<std::vector<std::string>> rows{{"", "GB/s", "memcpy", "ratio", "by CPU time"}};
  for (const auto& one : figures["full"])
    rows.push_back({one["case"], fmt::format("{:.1f}", one.value("gb_per_second", 0.0)),
                    fmt::format("{:.1f}", one.value("memcpy_gb_per_second", 0.0)),
                    fmt::format("{:.2f}x", one.value("ratio", 0.0)),
                    fmt::format("{:.2f}x", one.value("ratio_by_cpu_time", 0.0))});
  print_table(rows);
  std::cout << "\nSampled digests, from cold caches\n";
  rows = {{"parts", "samples each", "ms", "CPU ms"}};
  for (const auto& one : figures["sampled"])
    rows.push_back({dump(one["parts"]), dump(one["samples_each"]),
                    fmt::format("{:.3f}", one.value("seconds", 0.0) * 1e3),
                    fmt::format("{:.3f}", one.value("cpu_seconds", 0.0) * 1e3)});
  print_table(rows, ">");
}

} // namespace

expected<void> run_bench_digest(settings options, bool as_json) {
  options.token = make_token();
  SHARDWIRE_TRY(own, engine::start(options));
  SHARDWIRE_TRY(source, allocate_shareable(dtype::u8, {digested_bytes}));
  SHARDWIRE_TRY(target, allocate_shareable(dtype::u8, {digested_bytes}));
  std::iota(source.data<uint32_t>(), source.data<uint32_t>() + digested_bytes / 4, 1U << 28);
  std::memset(target.data(), 0, digested_bytes);
  digest_bench bench{*own, source, target};
  json figures{{"threads", own->core().workers.size()}, {"bytes", digested_bytes}};
  for (const auto& [name, part] : bench.full_cases()) {
    SHARDWIRE_TRY(found, bench.measure_full(name, part));
    figures["full"].push_back(found);
  }
  for (auto [count, samples] : {std::pair{8, 16}, {300, 16}, {300, 2000}, {50'000, 2}}) {
    SHARDWIRE_TRY(found, bench.measure_sampled(count, samples));
    figures["sampled"].push_back(found);
  }
  if (as_json)
    std::cout << dump(figures) << '\n';
  else
    print_digest_figures(figures);
  return {};
}

} // namespace shardwire
