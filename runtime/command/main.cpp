#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <iostream>

#include "shardwire/runtime/command/flags.hpp"
#include "shardwire/runtime/command/mesh_commands.hpp"

namespace shardwire {
namespace {

void add_plan(CLI::App& app, action& chosen) {
  auto arguments = std::make_shared<plan_arguments>();
  auto& command = *app.add_subcommand("plan", "Show what a reshard would move, from headers alone");
  add_request(command, arguments->request);
  command.add_option("--link-gbps", arguments->link_gbps, "Each rank's link, in Gbit/s")
      ->check(number_in(0.001, 1e6))
      ->capture_default_str();
  finish_command(command, chosen, [arguments](const settings& options, bool as_json) {
    return run_plan(*arguments, options, as_json);
  });
}

void add_reshard(CLI::App& app, action& chosen) {
  auto arguments = std::make_shared<reshard_arguments>();
  auto& command =
      *app.add_subcommand("reshard", "Move a model from one mesh of processes to another");
  add_reshard_flags(command, *arguments);
  finish_command(command, chosen, [arguments](const settings& options, bool as_json) {
    return run_reshard(*arguments, options, as_json);
  });
}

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

void add_bench(CLI::App& app, action& chosen) {
  auto& bench =
      *app.add_subcommand("bench", "Measure Shardwire beside its peers")->require_subcommand(1);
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
  finish_command(*bench.add_subcommand("mesh", "What launching and calling meshes costs"), chosen,
                 run_bench_mesh);
  finish_command(*bench.add_subcommand("pull", "What a pull costs that finds nothing new"), chosen,
                 run_bench_pull);
  finish_command(*bench.add_subcommand("gpu", "Reads of GPU memory beside cudaMemcpy"), chosen,
                 run_bench_gpu);
}

/// Hidden, and no part of the interface. The role and rank are there for whoever runs `ps`.
void add_rank(CLI::App& app) {
  auto& command = *app.add_subcommand("rank")->group("")->allow_extras();
  auto* index = command.add_option("--index")->required();
  auto* launcher = command.add_option("--launcher")->required();
  command.callback([=] { run_rank(launcher->as<std::string>(), index->as<uint32_t>()); });
}

void prepare_process() {
  // A closed one's number would go to a socket. Read-only, so that output to it still fails.
  for (int standard : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO})
    if (::fcntl(standard, F_GETFD) < 0)
      ::open("/dev/null", O_RDONLY);
  std::signal(SIGXFSZ, SIG_IGN);
  std::signal(SIGCHLD, SIG_DFL);
  if (rlimit files{}; ::getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    ::setrlimit(RLIMIT_NOFILE, &files);
  }
}

expected<void> run(int argc, char** argv) {
  CLI::App app{"Moves tensors between processes, one-sidedly and with no coordinator.",
               "shardwire"};
  app.set_version_flag("--version", SHARDWIRE_VERSION);
  app.require_subcommand(0, 1);
  action chosen;
  add_reshard(app, chosen);
  add_plan(app, chosen);
  std::vector<std::string> words{argv + 1, argv + argc};
  add_mesh_commands(app, chosen, words);
  add_bench(app, chosen);
  finish_command(*app.add_subcommand("doctor", "Say what works here, and what to change"), chosen,
                 run_doctor);
  add_rank(app);
  try {
    std::reverse(words.begin(), words.end()); // As CLI11 takes them.
    app.parse(words);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return {};
  } catch (const CLI::ParseError& problem) {
    bool has_bare_program =
        app.got_subcommand("launch") && dynamic_cast<const CLI::ExtrasError*>(&problem) != nullptr;
    return fail(errc::invalid_argument, "{}; {}see --help", problem.what(),
                has_bare_program ? "put the program after --, or " : "");
  }
  if (!chosen)
    return fail(errc::invalid_argument, "name a command, such as reshard; see --help");
  if (!app.get_subcommands().front()->get_group().empty()) // The hidden ones die of signals.
    catch_interrupts();
  return chosen();
}

} // namespace
} // namespace shardwire

int main(int argc, char** argv) {
  using namespace shardwire;
  prepare_process();
  expected<void> outcome;
  try {
    outcome = run(argc, argv);
  } catch (const std::exception& problem) {
    outcome = fail(errc::limit, "{}; check free memory and `ulimit -a`", problem.what());
  }
  if (outcome && (!std::cout.flush() || std::ferror(stdout) != 0))
    outcome = fail(errc::io, "cannot write to standard output; check where it goes");
  if (outcome)
    return 0;
  auto* own_end = std::find(argv, argv + argc, std::string_view{"--"});
  bool as_json = std::find(argv, own_end, std::string_view{"--json"}) != own_end;
  int status = report_failure(outcome.error(), as_json);
  rethrow_interrupt();
  return status;
}
