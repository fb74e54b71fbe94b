// How long one rank of eight takes to plan its reads from 256 sources.

#include <malloc.h>

#include <iostream>

#include "benchmarks.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/plan/read_plan.hpp"
#include "shardwire/transport/executor/staging_plan.hpp"

namespace shardwire {
namespace {

constexpr int64_t source_count = 256;
constexpr int64_t side = 2048;
constexpr int runs = 9;

enum class spread : uint8_t { experts, fsdp };

std::string name_of(int64_t tensor) {
  return fmt::format("model.layers.{}.mlp.experts.{}.weight", tensor / 512, tensor % 512);
}

void add(catalog_builder& builder, int64_t tensor, const box& region) {
  builder.add(builder.add_name(name_of(tensor)),
              {{side, side}, region, geometry::dense(dtype::bf16, region.shape)}, tensor);
}

std::vector<catalog> make_sources(spread how, int64_t tensors) {
  std::vector<catalog> sources;
  for (int64_t rank = 0; rank < source_count; ++rank) {
    constexpr auto rows = side / source_count;
    catalog_builder builder;
    if (how == spread::experts) {
      for (auto tensor = rank; tensor < tensors; tensor += source_count)
        add(builder, tensor, box::whole({side, side}));
    } else if (rank == 0) {
      for (int64_t tensor = 0; tensor < tensors; ++tensor)
        add(builder, tensor, {{0, 0}, {rows, side}});
    } else { // Equal names share one list, as they do in a subscriber.
      auto next = sources.front();
      next.forms.front().region.offset.front() = rank * rows;
      sources.push_back(std::move(next));
      continue;
    }
    sources.push_back(builder.finish());
  }
  return sources;
}

/// Row and column shards by turns, as in tensor parallelism.
catalog make_wanted(int64_t tensors) {
  catalog_builder builder;
  for (int64_t tensor = 0; tensor < tensors; ++tensor)
    add(builder, tensor, {{0, 0}, tensor % 2 == 0 ? dims{side / 8, side} : dims{side, side / 8}});
  return builder.finish();
}

struct plan_trial {
  std::vector<catalog> sources;
  catalog wanted;
  std::vector<double> seconds;
  size_t reads = 0;

  expected<void> run() {
    std::vector<const catalog*> offers;
    offers.reserve(sources.size());
    for (const auto& one : sources)
      offers.push_back(&one);
    plan_options options;
    options.shortest_direct_runs.assign(source_count, shortest_direct_run("verbs", true));
    options.ignore.emplace();
    ::malloc_trim(0); // A real plan is made once, in memory that it has to fault in.
    auto started = std::chrono::steady_clock::now();
    SHARDWIRE_TRY(made, plan_reads(offers, wanted, options));
    seconds.push_back(
        std::chrono::duration<double>{std::chrono::steady_clock::now() - started}.count());
    reads = 0;
    for (const auto& list : made.by_source)
      reads += list.size();
    return check_interrupt();
  }
};

expected<void> measure(spread how, int64_t most_tensors, json& results) {
  std::vector<plan_trial> trials;
  for (int64_t tensors = 4'000; tensors <= most_tensors; tensors *= 10)
    trials.push_back({make_sources(how, tensors), make_wanted(tensors)});
  for (int i = 0; i < runs; ++i)
    for (auto& one : trials)
      SHARDWIRE_CHECK(one.run());
  for (size_t i = 0; i < trials.size(); ++i) {
    results.push_back(
        {{"sources_hold", how == spread::experts ? "whole tensors" : "a shard of each"},
         {"tensors", trials[i].wanted.entries.size()},
         {"reads", trials[i].reads},
         {"seconds", median(trials[i].seconds)}});
    if (i > 0)
      results.back()["growth"] = median(trials[i].seconds) / median(trials[i - 1].seconds);
  }
  return {};
}

} // namespace

expected<void> run_bench_plan(const settings&, bool as_json) {
  auto results = json::array();
  SHARDWIRE_CHECK(measure(spread::experts, 400'000, results));
  SHARDWIRE_CHECK(measure(spread::fsdp, 40'000, results));
  std::vector<std::vector<std::string>> rows{
      {"sources hold", "tensors", "reads", "seconds", "growth"}};
  for (const auto& one : results) {
    rows.push_back({one["sources_hold"], dump(one["tensors"]), dump(one["reads"]),
                    fmt::format("{:.4f}", one.value("seconds", 0.0))});
    if (one.contains("growth"))
      rows.back().push_back(fmt::format("{:.1f}x", one.value("growth", 0.0)));
  }
  if (as_json) {
    std::cout << dump({{"sources", source_count}, {"plans", results}}) << '\n';
  } else {
    std::cout << fmt::format("One rank's plan for {} sources, median of {} interleaved runs\n",
                             source_count, runs);
    print_table(rows);
  }
  return {};
}

} // namespace shardwire
