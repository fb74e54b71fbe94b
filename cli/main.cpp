// The program `shardwire`.

#include <unistd.h>

#include "shardwire/cli/doctor/doctor_help.hpp"
#include "shardwire/cli/main_help.hpp"
#include "shardwire/cli/mesh/mesh_commands.hpp"
#include "shardwire/cli/program.hpp"
#include "shardwire/cli/reshard/plan_help.hpp"
#include "shardwire/cli/reshard/reshard_help.hpp"
#include "shardwire/runtime/start_process.hpp"

namespace shardwire {
namespace {

void add_doctor(CLI::App& app, action& chosen) {
  auto& command = add_command(app, "doctor", doctor_help);
  auto* peer = command
                   .add_option("--peer",
                               "Test the network path to another host, where --serve or any other "
                               "Shardwire process listens at this address")
                   ->type_name("HOST:PORT");
  auto* serve =
      command.add_flag("--serve")
          ->description(
              "Wait for --peer from other hosts until Ctrl-C, and print the command to run there")
          ->excludes(peer);
  finish_command(command, chosen, [peer, serve](const settings& options, bool as_json) {
    return *serve  ? run_doctor_server(options)
           : *peer ? run_doctor_on_peer(peer->as<std::string>(), options, as_json)
                   : run_doctor(options, as_json);
  });
}

void add_plan(CLI::App& app, action& chosen) {
  auto arguments = std::make_shared<plan_arguments>();
  auto& command = add_command(app, "plan", plan_help);
  add_request(command, arguments->request);
  command
      .add_option(
          "--changed", arguments->given.changed,
          "Plan for deltas, with this share of the elements changed at random, such as 0.01")
      ->type_name("SHARE")
      ->check(number_in(0, 1));
  command
      .add_option("--link-gbps", arguments->given.link_gbps,
                  "The speed of each rank's network link, in Gbit/s")
      ->type_name("RATE")
      ->check(number_in(0.001, 1e6))
      ->capture_default_str();
  command
      .add_option("--memory-gbs", arguments->given.memory_gbs,
                  "The speed of memcpy at each rank, in GB/s. It sets the time for quantising and "
                  "for finding changes")
      ->type_name("RATE")
      ->check(number_in(0.001, 1e6))
      ->capture_default_str();
  finish_command(command, chosen, [arguments](const settings& options, bool as_json) {
    return run_plan(*arguments, options, as_json);
  });
}

void add_reshard(CLI::App& app, action& chosen) {
  auto arguments = std::make_shared<reshard_arguments>();
  auto& command = add_command(app, "reshard", reshard_help);
  add_reshard_flags(command, *arguments);
  finish_command(command, chosen, [arguments](const settings& options, bool as_json) {
    return run_reshard(*arguments, options, as_json);
  });
}

void add_completion(CLI::App& app, action& chosen) {
  auto shell = std::make_shared<std::string>();
  auto& command = add_command(app, "completion", completion_help);
  command.add_option("SHELL", *shell, "The shell")->check(offering(completion_shells()));
  command.callback(
      [&chosen, shell] { chosen = [shell] { return print_completion_script(*shell); }; });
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
  if (words.size() > 2 && words[0] == complete_command && words[1] == "bench")
    std::swap(words[0], words[1]); // That program knows its own commands.
  if (!words.empty() && words.front() == "bench")
    return run_benchmarks(std::move(words));
  CLI::App app{"", "shardwire"};
  set_help(app, main_help);
  app.set_version_flag("--version", SHARDWIRE_VERSION)->description("Show the version");
  action chosen;
  add_reshard(app, chosen);
  add_plan(app, chosen);
  add_mesh_commands(app, chosen, words);
  add_doctor(app, chosen);
  add_command(app, "bench", {bench_summary}); // Only for the list of commands.
  add_completion(app, chosen);
  return parse_and_run(app, std::move(words), chosen);
}

} // namespace
} // namespace shardwire

int main(int argc, char** argv) {
  return shardwire::run_program(argc, argv, shardwire::run);
}
