// The program `shardwire-bench`, which `shardwire bench` runs.

#include "benchmarks.hpp"
#include "shardwire/cli/program.hpp"

namespace shardwire {
namespace {

void add_bench_tables(CLI::App& bench, action& chosen) {
  auto arguments = std::make_shared<bench_tables_arguments>();
  auto& command =
      *bench.add_subcommand("tables", "Resharding embedding tables beside a gloo all-to-all");
  command.add_option("--python", arguments->python, "A Python that has PyTorch, for gloo");
  auto add = [&](const char* flag, int& value, const char* help, int least, int most) {
    command.add_option(flag, value, help)->check(CLI::Range(least, most))->capture_default_str();
  };
  add("--ranks", arguments->ranks, "Processes", 2, 64);
  add("--tables", arguments->tables, "Tables, each with one state", 1, 10'000);
  add("--rows", arguments->rows, "A table's rows, on average", 1, 1 << 28);
  add("--columns", arguments->columns, "A table's columns", 1, 1 << 16);
  add("--plans", arguments->plans, "How many random plans to draw", 2, 1000);
  add("--steps", arguments->steps, "How often to reshard", 1, 10'000);
  command.add_option("--seed", arguments->seed, "For the plans")->capture_default_str();
  finish_command(command, chosen, [arguments](const settings& options, bool as_json) {
    return run_bench_tables(*arguments, options, as_json);
  });
}

void add_benchmarks(CLI::App& bench, action& chosen) {
  auto arguments = std::make_shared<bench_reshard_arguments>();
  auto& command = *bench.add_subcommand("reshard", "The reference job beside gloo and memcpy");
  command.add_option("--python", arguments->python, "A Python that has PyTorch, for gloo");
  command.add_option("--layers", arguments->layers, "The model's layers")
      ->check(CLI::Range(1, 1000))
      ->capture_default_str();
  add_repeat(command, arguments->repeat);
  add_device(command, arguments->device);
  finish_command(command, chosen, [arguments](const settings& options, bool as_json) {
    return run_bench_reshard(*arguments, options, as_json);
  });
  add_bench_tables(bench, chosen);
  finish_command(*bench.add_subcommand("registration", "What exposing a tensor costs"), chosen,
                 run_bench_registration);
  finish_command(*bench.add_subcommand("plan", "What planning for a large model costs"), chosen,
                 run_bench_plan);
  finish_command(*bench.add_subcommand("digest", "Digests of weights beside memcpy"), chosen,
                 run_bench_digest);
  finish_command(
      *bench.add_subcommand("transforms", "Quantising and deltas beside a cast and memcpy"), chosen,
      run_bench_transforms);
  finish_command(*bench.add_subcommand("mesh", "What launching and calling meshes costs"), chosen,
                 run_bench_mesh);
  finish_command(*bench.add_subcommand("pull", "What a pull costs that finds nothing new"), chosen,
                 run_bench_pull);
  finish_command(*bench.add_subcommand("gpu", "Reads of GPU memory beside cudaMemcpy"), chosen,
                 run_bench_gpu);
}

expected<void> run_benchmark(std::vector<std::string> words) {
  CLI::App app{"Measures Shardwire beside its peers.", "shardwire bench"};
  action chosen;
  add_benchmarks(app, chosen);
  add_helper(app, chosen, "bench-rank", run_bench_rank);
  add_helper(app, chosen, "bench-gpu-rank", run_bench_gpu_rank);
  return parse_and_run(app, std::move(words), chosen);
}

} // namespace
} // namespace shardwire

int main(int argc, char** argv) {
  return shardwire::run_program(argc, argv, shardwire::run_benchmark);
}
