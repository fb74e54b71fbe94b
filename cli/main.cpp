// The program `shardwire`.

#include <unistd.h>

#include "shardwire/cli/mesh/mesh_commands.hpp"
#include "shardwire/cli/program.hpp"
#include "shardwire/runtime/start_process.hpp"

namespace shardwire {
namespace {

void add_doctor(CLI::App& app, action& chosen) {
  auto& command = *app.add_subcommand("doctor", "Say what works here, and what to change");
  auto* peer =
      command.add_option("--peer", "Test each step of the path to a runtime on another host")
          ->type_name("HOST:PORT");
  auto* serve = command.add_flag("--serve")
                    ->description("Be that runtime, so that --peer can measure rates too")
                    ->excludes(peer);
  finish_command(command, chosen, [peer, serve](const settings& options, bool as_json) {
    return *serve  ? run_doctor_server(options)
           : *peer ? run_doctor_on_peer(peer->as<std::string>(), options, as_json)
                   : run_doctor(options, as_json);
  });
}

void add_plan(CLI::App& app, action& chosen) {
  auto arguments = std::make_shared<plan_arguments>();
  auto& command = *app.add_subcommand("plan", "Show what a reshard would move, from headers alone");
  add_request(command, arguments->request);
  command.add_option("--link-gbps", arguments->given.link_gbps, "Each rank's link, in Gbit/s")
      ->check(number_in(0.001, 1e6))
      ->capture_default_str();
  command
      .add_option("--memory-gbs", arguments->given.memory_gbs,
                  "Each rank's memcpy, in GB/s, which paces quantising and deltas")
      ->check(number_in(0.001, 1e6))
      ->capture_default_str();
  command
      .add_option("--changed", arguments->given.changed,
                  "Send deltas, with this share of the elements changed, such as 0.01")
      ->type_name("SHARE")
      ->check(number_in(0, 1));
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

/// The benchmarks are a program of their own, which takes this one's place.
expected<void> run_benchmarks(std::vector<std::string> words) {
  words.front() = std::filesystem::path{own_program()}.replace_filename("shardwire-bench");
  std::vector<char*> pointers(words.size() + 1);
  std::ranges::transform(words, pointers.begin(), [](std::string& one) { return one.data(); });
  ::execv(pointers.front(), pointers.data());
  return fail(errc::not_found, "cannot run {}: {}; build or install it beside this program",
              words.front(), errno_text(errno));
}

expected<void> run(std::vector<std::string> words) {
  if (!words.empty() && words.front() == "bench")
    return run_benchmarks(std::move(words));
  CLI::App app{"Moves tensors between processes, one-sidedly and with no coordinator.",
               "shardwire"};
  app.set_version_flag("--version", SHARDWIRE_VERSION);
  action chosen;
  add_reshard(app, chosen);
  add_plan(app, chosen);
  add_mesh_commands(app, chosen, words);
  app.add_subcommand("bench", "Measure Shardwire beside its peers"); // Only for the help.
  add_doctor(app, chosen);
  return parse_and_run(app, std::move(words), chosen);
}

} // namespace
} // namespace shardwire

int main(int argc, char** argv) {
  return shardwire::run_program(argc, argv, shardwire::run);
}
