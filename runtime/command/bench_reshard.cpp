// The reference job: Qwen3-0.6B's matrices in bf16, from two FSDP ranks to two TP ranks.

#include <iostream>

#include "shardwire/runtime/command/baselines.hpp"
#include "shardwire/runtime/command/commands.hpp"
#include "shardwire/runtime/command/output_folder.hpp"
#include "shardwire/runtime/command/sample_model.hpp"
#include "shardwire/tensor/fail.hpp"
#include "shardwire/tensor/text.hpp"
#include "shardwire/transport/net/token.hpp"

namespace shardwire {
namespace {

void print_summary(const json& summary, const std::string& path) {
  std::cout << fmt::format(
      "{} from fsdp=2 to tp=2, median of {} interleaved runs after one to warm up\n",
      format_bytes(summary["useful_bytes"]), summary["gloo"]["seconds"].size());
  std::vector<std::vector<std::string>> rows{{"", "seconds", "GB/s", "Shardwire is"}};
  auto own = summary["shardwire"].value("median_seconds", 0.0);
  for (const auto& [key, label] : std::initializer_list<std::pair<const char*, std::string>>{
           {"shardwire", "Shardwire (" + path + ")"},
           {"gloo", "gloo (PyTorch " + summary["gloo"].value("torch", "") + ")"},
           {"memcpy", "memcpy, 2 threads"}}) {
    auto seconds = summary[key].value("median_seconds", 0.0);
    rows.push_back({label, fmt::format("{:.4f}", seconds),
                    fmt::format("{:.2f}", summary[key].value("gb_per_second", 0.0)),
                    fmt::format("{:.2f}x", seconds / own)});
  }
  print_table(rows);
  std::cout << fmt::format("Verified. A rank's peak memory was at most {} above its shard.\n",
                           format_bytes(summary["peak_memory_above_shard_bytes"]));
}

} // namespace

expected<void> run_bench_reshard(const bench_reshard_arguments& arguments, const settings& options,
                                 bool as_json) {
  progress_bar bar{!as_json};
  bar.show("generating", 0, 0);
  std::error_code ignored;
  SHARDWIRE_TRY(scratch, output_folder::reserve(std::filesystem::temp_directory_path(ignored) /
                                                make_token()));
  const auto& folder = scratch->draft();
  SHARDWIRE_CHECK(
      write_sample_model(folder, {151936, 1024, 3072, arguments.layers, 16, 8, 128, false}));
  SHARDWIRE_TRY(job, reshard_job::prepare({folder, "fsdp=2", "tp=2"}, options, bar));
  SHARDWIRE_TRY(model, checkpoint::open(folder));
  SHARDWIRE_TRY(target, layout::resolve("tp=2", model));
  SHARDWIRE_TRY(gloo, gloo_baseline::start(arguments.python, model, target, folder));
  SHARDWIRE_CHECK(job->start());
  // Or the kernel would write it to disk in the middle of someone's turn.
  std::filesystem::remove(folder / "model.safetensors", ignored);
  SHARDWIRE_CHECK(job->repeat("warming up"));
  auto bytes = job->repeats().back().moved.useful_bytes;
  SHARDWIRE_TRY(plain_copy, memcpy_baseline::create(bytes));
  SHARDWIRE_CHECK(gloo->run());
  plain_copy.run();

  std::map<std::string, std::vector<double>> seconds;
  for (int i = 1; i <= arguments.repeat; ++i) {
    SHARDWIRE_CHECK(job->repeat(fmt::format("round {}/{}", i, arguments.repeat)));
    seconds["shardwire"].push_back(job->repeats().back().seconds);
    SHARDWIRE_TRY(gloo_seconds, gloo->run());
    seconds["gloo"].push_back(gloo_seconds);
    seconds["memcpy"].push_back(plain_copy.run());
  }
  SHARDWIRE_CHECK(job->verify());

  SHARDWIRE_TRY(summary, job->describe());
  for (const auto& [name, times] : seconds)
    summary[name] = {{"seconds", times},
                     {"median_seconds", median(times)},
                     {"gb_per_second", static_cast<double>(bytes) / median(times) / 1e9}};
  summary["gloo"]["torch"] = gloo->torch_version();
  summary["speedup"] = median(seconds["gloo"]) / median(seconds["shardwire"]);
  summary["ratio_to_memcpy"] = median(seconds["memcpy"]) / median(seconds["shardwire"]);
  int64_t overhead = 0;
  for (const auto& rank : summary["ranks"])
    overhead = std::max(
        overhead, rank["peak_memory_bytes"].get<int64_t>() - rank["shard_bytes"].get<int64_t>());
  summary["peak_memory_above_shard_bytes"] = overhead;
  bar.clear();
  if (as_json)
    std::cout << dump(summary) << '\n';
  else
    print_summary(summary, path_taken(job->repeats().back().moved));
  return {};
}

} // namespace shardwire
