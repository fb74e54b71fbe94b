#include <sys/resource.h>

#include <csignal>
#include <iostream>

#include <CLI/CLI.hpp>

#include "shardwire/runtime/command/commands.hpp"
#include "shardwire/tensor/fail.hpp"

namespace shardwire {
namespace {

using action = std::function<expected<void>()>;

const CLI::Validator not_empty{
    [](const std::string& value) { return value.empty() ? "it is empty" : ""; }, ""};

void add_transport(CLI::App& command, std::string& transport) {
  command.add_option("--transport", transport, "The back end; auto takes the fastest that works")
      ->check(CLI::IsMember({"auto", "shm", "verbs", "tcp"}));
}

void add_repeat(CLI::App& command, int& repeat) {
  command.add_option("--repeat", repeat, "How often to move all the bytes")
      ->check(CLI::Range(1, 1'000'000))
      ->capture_default_str();
}

void add_json(CLI::App& command, bool& as_json) {
  command.add_flag("--json", as_json, "Print one JSON object");
}

void add_reshard(CLI::App& app, action& chosen) {
  auto arguments = std::make_shared<reshard_arguments>();
  auto& command =
      *app.add_subcommand("reshard", "Move a model from one mesh of processes to another");
  command.add_option("MODEL", arguments->request.model, "A .safetensors file or a model folder")
      ->required()
      ->check(not_empty);
  command.add_option("--from", arguments->request.from, "The sources' layout; by default one rank")
      ->type_name("LAYOUT")
      ->check(not_empty);
  command.add_option("--to", arguments->request.to, "The destinations' layout")
      ->type_name("LAYOUT")
      ->required()
      ->check(not_empty);
  command.add_option("--out", arguments->out, "An absent or empty folder for rank-N.safetensors")
      ->type_name("DIR")
      ->check(not_empty);
  add_repeat(command, arguments->repeat);
  add_transport(command, arguments->request.transport);
  add_json(command, arguments->as_json);
  command.footer("LAYOUT is a JSON file, or a shorthand of dp, fsdp, tp and ep such as dp=2,tp=4.");
  command.callback(
      [&chosen, arguments] { chosen = [arguments] { return run_reshard(*arguments); }; });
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
  add_transport(command, arguments->transport);
  add_json(command, arguments->as_json);
  command.callback(
      [&chosen, arguments] { chosen = [arguments] { return run_bench_reshard(*arguments); }; });
}

/// Hidden, and no part of the interface. The role and rank are there for whoever runs `ps`.
void add_rank(CLI::App& app) {
  auto& command = *app.add_subcommand("rank")->group("")->allow_extras();
  auto* index = command.add_option("--index")->required();
  auto* launcher = command.add_option("--launcher")->required();
  command.callback([=] { run_rank(launcher->as<std::string>(), index->as<uint32_t>()); });
}

void prepare_process() {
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
  add_bench(app, chosen);
  add_rank(app);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return {};
  } catch (const CLI::ParseError& problem) {
    return fail(errc::invalid_argument, "{}; see --help", problem.what());
  }
  if (!chosen)
    return fail(errc::invalid_argument, "name a command, such as reshard; see --help");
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
  if (outcome && !std::cout.flush())
    outcome = fail(errc::io, "cannot write to standard output; check where it goes");
  if (outcome)
    return 0;
  bool as_json = std::find(argv, argv + argc, std::string_view{"--json"}) != argv + argc;
  int status = report_failure(outcome.error(), as_json);
  rethrow_interrupt();
  return status;
}
