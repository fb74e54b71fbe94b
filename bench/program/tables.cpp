// Resharding embedding tables between training steps, beside one padded all-to-all.

#include <fstream>
#include <iostream>

#include "baselines.hpp"
#include "benchmarks.hpp"
#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/cli/mesh/mesh_commands.hpp"
#include "shardwire/cli/output_folder.hpp"
#include "shardwire/cli/own_runtime.hpp"
#include "shardwire/net/auth/token.hpp"
#include "shardwire/runtime/start_process.hpp"
#include "shardwire/tensor/tables/table_json.hpp"
#include "table_workload.hpp"

namespace shardwire {
namespace {

constexpr const char* baseline_script =
#include "gloo_tables.inc"
    ;

expected<void> call_all(const actor_mesh& ranks, const std::string& endpoint,
                        const json& arguments = {}) {
  return finish(ranks.call(endpoint, arguments)).and_then(&call_results::check);
}

expected<actor_mesh> start_trainers(const runtime_ref& wire, const table_workload& job) {
  launch_options how{.program = {own_program(), "bench-rank"}, .on_output = {}};
  SHARDWIRE_TRY(procs, finish(spawn_procs(wire, fmt::format("ranks={}", job.ranks), how)));
  SHARDWIRE_TRY(ranks, finish(procs.spawn("trainer", "table_trainer", job)));
  SHARDWIRE_TRY(handles, finish(ranks.call("handle")).and_then(&call_results::values<json>));
  SHARDWIRE_CHECK(call_all(ranks, "connect", {{"ranks", handles}}));
  return ranks;
}

expected<std::unique_ptr<gloo_baseline>> start_baseline(const bench_tables_arguments& arguments,
                                                        const table_workload& job,
                                                        const std::filesystem::path& scratch) {
  json told{{"ranks", job.ranks}};
  for (int64_t i = 0; i < job.plans; ++i)
    told["plans"].push_back(job.draw_plan(i));
  for (int64_t step = 0; step <= arguments.steps + 1; ++step)
    told["plan_at"].push_back(job.plan_at(step));
  if (!(std::ofstream{scratch / "job.json"} << told << std::flush))
    return fail(errc::io, "cannot write in {}; check TMPDIR", scratch.string());
  return gloo_baseline::start(arguments.python, baseline_script, job.ranks, scratch,
                              scratch / "job.json");
}

/// The same figures as the baseline gives: sums over ranks, and the peaks of one.
expected<json> take_step(const actor_mesh& ranks) {
  SHARDWIRE_CHECK(call_all(ranks, "train"));
  auto start = std::chrono::steady_clock::now();
  SHARDWIRE_TRY(reports,
                finish(ranks.call("reshard")).and_then(&call_results::values<reshard_report>));
  std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
  SHARDWIRE_CHECK(call_all(ranks, "verify"));
  reshard_report all;
  int64_t most_offloaded = 0;
  for (const auto& one : reports) {
    all.moved.add(one.moved);
    all.offloaded_bytes += one.offloaded_bytes;
    all.peak_device_bytes = std::max(all.peak_device_bytes, one.peak_device_bytes);
    most_offloaded = std::max(most_offloaded, one.offloaded_bytes);
  }
  return json{{"seconds", took.count()},
              {"moved_bytes", all.moved.wire_bytes},
              {"offloaded_bytes", all.offloaded_bytes},
              {"peak_device_bytes", all.peak_device_bytes},
              {"peak_host_bytes", most_offloaded}};
}

json sum_up(const json& steps) {
  json all{{"steps", steps}};
  std::vector<double> seconds;
  for (const auto& one : steps) {
    seconds.push_back(one["seconds"]);
    for (const auto* key : {"moved_bytes", "offloaded_bytes"})
      all[key] = all.value(key, int64_t{0}) + one[key].get<int64_t>();
    for (const auto* key : {"peak_device_bytes", "peak_host_bytes"})
      all[key] = std::max(all.value(key, int64_t{0}), one[key].get<int64_t>());
  }
  all["median_seconds"] = median(seconds);
  return all;
}

void print_tables_summary(const json& summary) {
  auto steps = std::ssize(summary["shardwire"]["steps"]);
  std::cout << fmt::format(
      "{} of tables and state on {} ranks, {} reshards in turns after one to warm up\n",
      format_bytes(summary["table_bytes"]), summary["job"].value("ranks", 0), steps);
  std::vector<std::vector<std::string>> rows{
      {"", "median seconds", "moved", "offloaded", "peak on device", "peak on host"}};
  for (const auto& [key, label] : {std::pair{"shardwire", "Shardwire"},
                                   std::pair{"baseline", "offload and gloo all-to-all"}}) {
    const auto& one = summary[key];
    rows.push_back({label, fmt::format("{:.3f}", one.value("median_seconds", 0.0)),
                    format_bytes(one["moved_bytes"].get<int64_t>() / steps),
                    format_bytes(one["offloaded_bytes"].get<int64_t>() / steps),
                    format_bytes(one["peak_device_bytes"]), format_bytes(one["peak_host_bytes"])});
  }
  print_table(rows);
  std::cout << fmt::format(
      "Verified. Shardwire is {:.2f}x. Bytes are a reshard's mean, and peaks are of one rank.\n",
      summary.value("speedup", 0.0));
}

} // namespace

expected<void> run_bench_tables(const bench_tables_arguments& arguments, const settings& options,
                                bool as_json) {
  table_workload job{arguments.ranks,   arguments.tables, arguments.rows,
                     arguments.columns, arguments.plans,  arguments.seed};
  progress_bar bar{!as_json};
  bar.show("starting", 0, 0);
  std::error_code ignored;
  SHARDWIRE_TRY(scratch, output_folder::reserve(std::filesystem::temp_directory_path(ignored) /
                                                make_token()));
  SHARDWIRE_TRY(gloo, start_baseline(arguments, job, scratch->draft()));
  SHARDWIRE_TRY(wire, start_own_runtime(options));
  SHARDWIRE_TRY(ranks, start_trainers(*wire, job));
  json ours;
  json theirs;
  for (int64_t step = 0; step <= arguments.steps; ++step) {
    bar.show(fmt::format("step {}/{}", step, arguments.steps), 0, 0);
    SHARDWIRE_TRY(own, take_step(ranks));
    SHARDWIRE_TRY(other, gloo->run());
    if (step == 0)
      continue;
    own["plan"] = job.plan_at(step + 1);
    ours.push_back(own);
    theirs.push_back(other);
  }
  json summary{
      {"job", job}, {"shardwire", sum_up(ours)}, {"baseline", sum_up(theirs)}, {"verified", true}};
  summary["baseline"]["torch"] = gloo->torch_version();
  summary["speedup"] = summary["baseline"].value("median_seconds", 0.0) /
                       summary["shardwire"].value("median_seconds", 0.0);
  int64_t total = 0;
  for (int64_t rank = 0; rank < job.ranks; ++rank) {
    summary["budget_bytes"].push_back(job.budget_of(rank));
    total += bytes_on(job.all_tables(), job.draw_plan(0), rank);
  }
  summary["table_bytes"] = total;
  bar.clear();
  if (as_json)
    std::cout << dump(summary) << '\n';
  else
    print_tables_summary(summary);
  return {};
}

} // namespace shardwire
