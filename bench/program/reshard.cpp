// The reference job: Qwen3-0.6B's matrices in bf16, from two FSDP ranks to two TP ranks.

#include <iostream>

#include "baselines.hpp"
#include "benchmarks.hpp"
#include "gpu_baseline.hpp"
#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/cli/output_folder.hpp"
#include "shardwire/cli/sample_model.hpp"
#include "shardwire/net/auth/token.hpp"
#include "shardwire/runtime/calls/call_results.hpp"

namespace shardwire {
namespace {

constexpr const char* gloo_script =
#include "gloo_reshard.inc"
    ;

/// Its sources shard dimension 0 over two ranks.
expected<std::unique_ptr<gloo_baseline>> start_gloo(const std::string& python,
                                                    const checkpoint& model, const layout& target,
                                                    const std::filesystem::path& scratch) {
  auto tensors = json::array();
  for (size_t i = 0; i < model.tensors.size(); ++i)
    tensors.push_back({model.tensors[i].shape, target.tensors[i].front().dimension});
  return gloo_baseline::start(python, gloo_script, 4, scratch, dump(tensors));
}

void print_summary(const json& summary, const std::string& path) {
  std::cout << fmt::format(
      "{} from fsdp=2 to tp=2, median of {} interleaved runs after one to warm up\n",
      format_bytes(summary["useful_bytes"]), summary["shardwire"]["seconds"].size());
  std::vector<std::vector<std::string>> rows{{"", "seconds", "GB/s", "Shardwire is"}};
  auto own = summary["shardwire"].value("median_seconds", 0.0);
  for (const auto& [key, label] : std::initializer_list<std::pair<const char*, std::string>>{
           {"shardwire", "Shardwire (" + path + ")"},
           {"gloo", "gloo (PyTorch " + summary.value("/gloo/torch"_json_pointer, "") + ")"},
           {"memcpy", "memcpy, 2 threads"},
           {"cuda_memcpy", "cudaMemcpy within a GPU"}}) {
    if (!summary.contains(key))
      continue;
    auto seconds = summary[key].value("median_seconds", 0.0);
    rows.push_back({label, fmt::format("{:.4f}", seconds),
                    fmt::format("{:.2f}", summary[key].value("gb_per_second", 0.0)),
                    fmt::format("{:.2f}x", seconds / own)});
  }
  print_table(rows);
  if (!summary.contains("cuda_memcpy")) // The ranks then keep a copy on the host.
    std::cout << fmt::format("Verified. A rank's peak memory was at most {} above its shard.\n",
                             format_bytes(summary["peak_memory_above_shard_bytes"]));
}

/// Each gives its seconds.
using baseline_map = std::map<std::string, std::function<expected<double>()>>;

expected<baseline_map> on_gpu(int64_t bytes) {
  SHARDWIRE_TRY(home, cuda::primary_context(0));
  SHARDWIRE_TRY(source, cuda::allocate(home, bytes));
  SHARDWIRE_TRY(target, cuda::allocate(home, bytes));
  return baseline_map{{"cuda_memcpy", [bytes, home = home, source = source, target = target] {
                         return time_plain_gpu_copy(home, target.base, source.base, bytes);
                       }}};
}

expected<baseline_map> on_host(int64_t bytes, gloo_baseline& gloo) {
  SHARDWIRE_TRY(plain, memcpy_baseline::create(bytes));
  return baseline_map{{"gloo", [&gloo] { return gloo.run().and_then(value_as<double>); }},
                      {"memcpy", [plain = plain] { return expected<double>{plain.run()}; }}};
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
  SHARDWIRE_TRY(
      job, reshard_job::prepare({folder, "fsdp=2", "tp=2", "", arguments.device}, options, bar));
  SHARDWIRE_TRY(model, checkpoint::open(folder));
  SHARDWIRE_TRY(target, layout::resolve("tp=2", model));
  SHARDWIRE_TRY(gloo, arguments.device == "cuda"
                          ? nullptr
                          : start_gloo(arguments.python, model, target, folder));
  SHARDWIRE_CHECK(job->start());
  // Or the kernel would write it to disk in the middle of someone's turn.
  std::filesystem::remove(folder / "model.safetensors", ignored);
  SHARDWIRE_CHECK(job->repeat("warming up"));
  auto bytes = job->repeats().back().moved.useful_bytes;
  SHARDWIRE_TRY(baselines, gloo ? on_host(bytes, *gloo) : on_gpu(bytes));
  for (const auto& [name, run] : baselines)
    SHARDWIRE_CHECK(run());

  std::map<std::string, std::vector<double>> seconds;
  for (int i = 1; i <= arguments.repeat; ++i) {
    SHARDWIRE_CHECK(job->repeat(fmt::format("round {}/{}", i, arguments.repeat)));
    seconds["shardwire"].push_back(job->repeats().back().seconds);
    for (const auto& [name, run] : baselines) {
      SHARDWIRE_TRY(took, run());
      seconds[name].push_back(took);
    }
  }
  SHARDWIRE_CHECK(job->verify());

  SHARDWIRE_TRY(summary, job->describe());
  for (const auto& [name, times] : seconds)
    summary[name] = {{"seconds", times},
                     {"median_seconds", median(times)},
                     {"gb_per_second", static_cast<double>(bytes) / median(times) / 1e9}};
  if (gloo) {
    summary["gloo"]["torch"] = gloo->torch_version();
    summary["speedup"] = median(seconds["gloo"]) / median(seconds["shardwire"]);
  }
  summary["ratio_to_memcpy"] =
      median(seconds[gloo ? "memcpy" : "cuda_memcpy"]) / median(seconds["shardwire"]);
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
