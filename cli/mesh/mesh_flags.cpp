#include "shardwire/cli/mesh/mesh_commands.hpp"
#include "shardwire/cli/mesh/mesh_help.hpp"
#include "shardwire/cli/program.hpp"
#include "shardwire/cli/repl/repl_help.hpp"
#include "shardwire/runtime/keeper/keeper_main.hpp"
#include "shardwire/runtime/mesh/join.hpp"

namespace shardwire {
namespace {

/// `target` is a duration, or an optional one.
CLI::Option* add_seconds(CLI::App& command, const std::string& flag, auto& target,
                         const std::string& help) {
  auto store = [&target](double seconds) {
    target = std::chrono::duration_cast<duration>(std::chrono::duration<double>{seconds});
  };
  return command.add_option_function<double>(flag, store, help)
      ->type_name("SECONDS")
      ->check(number_in(0, 1e9));
}

std::string seconds_text(duration time) {
  return fmt::format("{:g}", std::chrono::duration<double>{time}.count());
}

/// Each use of the flag adds its value as it is, which CLI11's own lists would not do with "[a,b]".
CLI::Option* add_each(CLI::App& command, const std::string& flag,
                      const std::function<void(const std::string&)>& take,
                      const std::string& help) {
  return command.add_option_function<std::string>(flag, take, help)->trigger_on_parse();
}

void add_placement_flags(CLI::App& command, launch_options& options) {
  command.option_defaults()->group("Where the ranks run");
  command
      .add_option_function<std::string>(
          "--on",
          [&](const std::string& name) {
            options.on = name == "ssh"     ? launcher::ssh
                         : name == "slurm" ? launcher::slurm
                                           : launcher::local;
          },
          "What starts the ranks")
      ->type_name("LAUNCHER")
      ->check(one_of({"local", "ssh", "slurm"}))
      ->default_str("local");
  command
      .add_option("--hosts", options.hosts,
                  "With --on ssh, the hosts. ssh must log in to them without a prompt")
      ->type_name("A,B,...")
      ->delimiter(',')
      ->allow_extra_args(false);
  command.add_option("--nodes", options.nodes, "With --on slurm, the number of nodes")
      ->type_name("N")
      ->default_str("the mesh's first size if it is named hosts or nodes, and otherwise 1");
  add_each(
      command, "--launcher-arg",
      [&](const auto& word) { options.launcher_arguments.push_back(word); },
      "Pass one more argument to ssh or srun, as in --launcher-arg=--partition=gpu. May be "
      "repeated")
      ->type_name("WORD");
  command
      .add_option("--bind", options.bind,
                  "How ranks are bound to CPU cores. auto gives each rank a share of the cores "
                  "near its GPU, and cores also divides them on a host with no GPU")
      ->type_name("MODE")
      ->check(offering({"auto", "cores", "none"}))
      ->capture_default_str();
}

void add_environment_flags(CLI::App& command, launch_options& options) {
  command.option_defaults()->group("Environment and output");
  add_each(
      command, "--env",
      [&](const std::string& entry) {
        auto name = entry.substr(0, entry.find('='));
        const char* own = std::getenv(name.c_str());
        if (name == entry && own == nullptr)
          throw CLI::ValidationError{"--env " + entry +
                                     " has no value, either in the flag or in the environment"};
        options.environment[name] = name == entry ? own : entry.substr(name.size() + 1);
      },
      "Set a variable for the ranks. With no VALUE, pass on its value here. Over ssh, only these "
      "variables and the settings are passed on. May be repeated")
      ->type_name("NAME[=VALUE]");
  command.add_flag("!--no-torch-env", options.torch_env,
                   "Do not set RANK, WORLD_SIZE and the other variables of torch.distributed");
  command
      .add_option("--log-dir", options.log_folder,
                  "Also write each rank's output to DIR/rank-N.log on its own host. For a named "
                  "mesh, this replaces the default log folder")
      ->type_name("DIR");
  command.add_flag("!--no-fold", options.fold,
                   "Show every line. Otherwise equal lines within 0.1 s become one, such as `[0-3] "
                   "loading (x2)`");
}

void add_launch_flags(CLI::App& command, launch_options& options) {
  command
      .add_option("--name", options.name,
                  "Name the mesh, so that ps, top, logs, repl and stop can find it")
      ->type_name("NAME")
      ->check(not_empty);
  command.add_flag("--detach", options.detach,
                   "Return once the ranks run, and leave them running. Needs --name");
  add_placement_flags(command, options);
  add_environment_flags(command, options);
  command.option_defaults()->group("Failures and stopping");
  command
      .add_option("--restarts", options.restarts,
                  "How many times each rank is restarted after it fails")
      ->type_name("N")
      ->capture_default_str();
  add_seconds(command, "--backoff", options.backoff,
              "The pause before a rank's first restart. It doubles each time, up to 30 s")
      ->default_str(seconds_text(options.backoff));
  add_seconds(command, "--start-timeout", options.start_timeout,
              "How long hosts have to answer. Time in Slurm's queue does not count")
      ->default_str(seconds_text(options.start_timeout));
  add_seconds(command, "--grace", options.grace,
              "How long ranks have to save their work, from SIGTERM until SIGKILL. See Stopping "
              "below for the defaults");
}

/// The program's words are the user's own, and are kept from the parser.
std::vector<std::string> take_program(std::vector<std::string>& words) {
  auto mark = std::find(words.begin(), words.end(), "--");
  std::vector<std::string> program{mark == words.end() ? mark : mark + 1, words.end()};
  words.erase(mark, words.end());
  return program;
}

expected<void> parse_words(CLI::App& command, std::vector<std::string> words) {
  std::reverse(words.begin(), words.end());
  command.set_help_flag();
  try {
    command.parse(words);
  } catch (const CLI::ParseError& problem) {
    return explain_refusal(command, problem);
  }
  return {};
}

void add_launch(CLI::App& app, action& chosen, std::vector<std::string> program) {
  auto arguments = std::make_shared<launch_arguments>();
  arguments->options.program = std::move(program);
  auto& command = add_command(app, "launch", launch_help);
  command
      .add_option("--mesh", arguments->mesh,
                  "The mesh's dimensions and sizes, such as hosts=2,gpus=8. Required")
      ->type_name("MESH")
      ->required()
      ->check(not_empty);
  add_launch_flags(command, arguments->options);
  command
      .add_option_function<std::string>(
          "--on-failure",
          [arguments](const std::string& what) { arguments->stops_on_failure = what == "stop"; },
          "What the other ranks do when one has failed and has no restarts left. A detached mesh "
          "always continues")
      ->type_name("ACTION")
      ->check(one_of({"stop", "continue"}))
      ->default_str("stop");
  finish_command(command, chosen, [arguments](const settings& options, bool as_json) {
    return run_launch(*arguments, options, as_json);
  });
}

void add_top(CLI::App& app, action& chosen) {
  auto arguments = std::make_shared<top_arguments>();
  auto& command = add_command(app, "top", top_help);
  command.add_option(mesh_argument, arguments->name, "The mesh's name")->required();
  command.add_option("--interval", arguments->interval, "The time between two samples")
      ->type_name("SECONDS")
      ->check(number_in(0.05, 3600))
      ->capture_default_str();
  command.add_flag("--once", arguments->once,
                   "Print the tables once and exit, as it also does when it is not on a terminal");
  command.add_flag(
      "--prometheus", arguments->prometheus,
      "Print the counters once in Prometheus's text format, with the labels mesh and rank");
  finish_command(command, chosen, [arguments](const settings& options, bool as_json) {
    return run_top(*arguments, options, as_json);
  });
}

void add_logs(CLI::App& app, action& chosen) {
  auto arguments = std::make_shared<logs_arguments>();
  auto& command = add_command(app, "logs", logs_help);
  command.add_option(mesh_argument, arguments->name, "The mesh's name")
      ->check(not_empty)
      ->required();
  command.add_option("-r,--rank", arguments->ranks, "Show only these ranks, such as 0,4-7")
      ->type_name("RANKS")
      ->check(not_empty);
  command.add_option("-n,--tail", arguments->tail, "Show only this many of each rank's last lines")
      ->type_name("LINES")
      ->check(whole_number_in(0, 1'000'000'000'000'000));
  command.add_flag("-f,--follow", arguments->follows,
                   "Keep showing new lines until those ranks have ended");
  finish_command(command, chosen, [arguments](const settings& options, bool as_json) {
    return run_logs(*arguments, options, as_json);
  });
}

void add_stop(CLI::App& app, action& chosen) {
  auto name = std::make_shared<std::string>();
  auto grace = std::make_shared<duration>(proc_mesh::default_grace);
  auto& command = add_command(app, "stop", stop_help);
  command.add_option(mesh_argument, *name, "The mesh's name")->check(not_empty)->required();
  add_seconds(command, "--grace", *grace,
              "How long ranks have to save their work, from SIGTERM until SIGKILL")
      ->default_str(seconds_text(*grace));
  command
      .add_flag_callback(
          "--force", [grace] { *grace = {}; },
          "Send SIGKILL at once, even if an earlier stop is still waiting for the ranks")
      ->excludes("--grace");
  finish_command(command, chosen, [=](const settings& options, bool as_json) {
    return run_stop(*name, *grace, options, as_json);
  });
}

void add_by_name(CLI::App& command, action& chosen, decltype(run_ps)* run,
                 const std::string& help) {
  auto name = std::make_shared<std::string>();
  finish_command(command, chosen, [=](const settings& options, bool as_json) {
    return run(*name, options, as_json);
  });
  command.add_option(mesh_argument, *name, help)->check(not_empty);
}

} // namespace

void add_mesh_commands(CLI::App& app, action& chosen, std::vector<std::string>& words) {
  add_launch(app, chosen,
             !words.empty() && words.front() == "launch" ? take_program(words)
                                                         : std::vector<std::string>{});
  add_by_name(add_command(app, "ps", ps_help), chosen, run_ps, "List the ranks of this mesh");
  add_top(app, chosen);
  add_logs(app, chosen);
  add_stop(app, chosen);
  auto& repl = add_command(app, "repl", repl_help);
  add_by_name(repl, chosen, run_repl, "Attach to this named mesh first");
  repl.get_option("--json")->group(""); // Hidden, and parsed only to be refused with a reason.
  add_helper(app, chosen, "keeper", run_keeper);
  add_helper(app, chosen, "serve", [] { return serve_mesh(); });
}

expected<launch_arguments> parse_launch(std::vector<std::string> words) {
  launch_arguments arguments;
  arguments.options.program = take_program(words);
  CLI::App command{"", "shardwire launch"};
  command.add_option("MESH,--mesh", arguments.mesh)->required();
  add_launch_flags(command, arguments.options);
  SHARDWIRE_CHECK(parse_words(command, std::move(words)));
  return arguments;
}

expected<reshard_arguments> parse_reshard(std::vector<std::string> words) {
  reshard_arguments arguments;
  CLI::App command{"", "shardwire reshard"};
  add_reshard_flags(command, arguments);
  SHARDWIRE_CHECK(parse_words(command, std::move(words)));
  return arguments;
}

} // namespace shardwire
