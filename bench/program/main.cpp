// The program `shardwire-bench`, which `shardwire bench` runs.

#include "bench_help.hpp"
#include "benchmarks.hpp"
#include "shardwire/cli/program.hpp"

namespace shardwire {
namespace {

void add_python(CLI::App& command, std::string& python) {
  command.add_option("--python", python, "A Python that has PyTorch, to run gloo")
      ->type_name("PROGRAM")
      ->default_str("the one that `./dev test` has installed in this build, or else python3");
}

void add_bench_tables(CLI::App& bench, action& chosen) {
  auto arguments = std::make_shared<bench_tables_arguments>();
  auto& command = add_command(bench, "tables", bench_tables_help);
  add_python(command, arguments->python);
  auto add = [&](const char* flag, int& value, const char* help, int least, int most) {
    command.add_option(flag, value, help)
        ->type_name("N")
        ->check(whole_number_in(least, most))
        ->capture_default_str();
  };
  add("--ranks", arguments->ranks, "The number of processes, from 2 to 64", 2, 64);
  add("--tables", arguments->tables, "The number of tables. Each has one optimizer state", 1,
      10'000);
  add("--rows", arguments->rows, "The rows of a table, on average", 1, 1 << 28);
  add("--columns", arguments->columns, "The columns of a table", 1, 1 << 16);
  add("--plans", arguments->plans, "How many random sharding plans to draw", 2, 1000);
  add("--steps", arguments->steps, "How many reshards to time", 1, 10'000);
  command.add_option("--seed", arguments->seed, "The seed for the random plans")
      ->type_name("N")
      ->capture_default_str();
  finish_command(command, chosen, [arguments](const settings& options, bool as_json) {
    return run_bench_tables(*arguments, options, as_json);
  });
}

void add_benchmarks(CLI::App& bench, action& chosen) {
  auto arguments = std::make_shared<bench_reshard_arguments>();
  auto& command = add_command(bench, "reshard", bench_reshard_help);
  add_python(command, arguments->python);
  command.add_option("--layers", arguments->layers, "The number of layers in the model")
      ->type_name("N")
      ->check(whole_number_in(1, 1000))
      ->capture_default_str();
  add_repeat(command, arguments->repeat);
  add_device(command, arguments->device);
  finish_command(command, chosen, [arguments](const settings& options, bool as_json) {
    return run_bench_reshard(*arguments, options, as_json);
  });
  add_bench_tables(bench, chosen);
  finish_command(add_command(bench, "registration", bench_registration_help), chosen,
                 run_bench_registration);
  finish_command(add_command(bench, "plan", bench_plan_help), chosen, run_bench_plan);
  finish_command(add_command(bench, "digest", bench_digest_help), chosen, run_bench_digest);
  finish_command(add_command(bench, "transforms", bench_transforms_help), chosen,
                 run_bench_transforms);
  finish_command(add_command(bench, "mesh", bench_mesh_help), chosen, run_bench_mesh);
  finish_command(add_command(bench, "pull", bench_pull_help), chosen, run_bench_pull);
  finish_command(add_command(bench, "gpu", bench_gpu_help), chosen, run_bench_gpu);
}

expected<void> run_benchmark(std::vector<std::string> words) {
  CLI::App app{"", "shardwire bench"};
  set_help(app, bench_help);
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
