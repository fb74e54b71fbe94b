#include "shardwire/cli/mesh/mesh_commands.hpp"
#include "shardwire/cli/program.hpp"
#include "shardwire/runtime/keeper/keeper_main.hpp"
#include "shardwire/runtime/mesh/join.hpp"

namespace shardwire {
namespace {

/// `target` is a duration, or an optional one.
void add_seconds(CLI::App& command, const std::string& flag, auto& target,
                 const std::string& help) {
  auto store = [&target](double seconds) {
    target = std::chrono::duration_cast<duration>(std::chrono::duration<double>{seconds});
  };
  command.add_option_function<double>(flag, store, help)
      ->type_name("SECONDS")
      ->check(number_in(0, 1e9));
}

/// Each use of the flag adds its value as it is, which CLI11's own lists would not do with "[a,b]".
CLI::Option* add_each(CLI::App& command, const std::string& flag,
                      const std::function<void(const std::string&)>& take,
                      const std::string& help) {
  return command.add_option_function<std::string>(flag, take, help)->trigger_on_parse();
}

void add_launch_flags(CLI::App& command, launch_options& options) {
  command
      .add_option_function<std::string>(
          "--on",
          [&](const std::string& name) {
            options.on = name == "ssh"     ? launcher::ssh
                         : name == "slurm" ? launcher::slurm
                                           : launcher::local;
          },
          "Where the ranks run")
      ->check(CLI::IsMember({"local", "slurm", "ssh"}));
  command.add_option("--hosts", options.hosts, "For ssh: the hosts")
      ->type_name("A,B")
      ->delimiter(',')
      ->allow_extra_args(false);
  command.add_option("--nodes", options.nodes,
                     "For Slurm, if the mesh does not begin with hosts=N");
  add_each(
      command, "--launcher-arg",
      [&](const auto& word) { options.launcher_arguments.push_back(word); },
      "For ssh or srun, as in --launcher-arg=--partition=gpu")
      ->type_name("WORD");
  add_each(
      command, "--env",
      [&](const std::string& entry) {
        auto name = entry.substr(0, entry.find('='));
        const char* own = std::getenv(name.c_str());
        if (name == entry && own == nullptr)
          throw CLI::ValidationError{"--env " + entry +
                                     " has no value, here or in the environment"};
        options.environment[name] = name == entry ? own : entry.substr(name.size() + 1);
      },
      "Set a variable for the ranks, or pass one on")
      ->type_name("NAME[=VALUE]");
  command.add_option("--name", options.name, "For ps, top, logs, repl and stop")->check(not_empty);
  command.add_flag("--detach", options.detach, "Return once it runs, and leave it running");
  command.add_option("--restarts", options.restarts,
                     "How often a rank that fails is started again");
  add_seconds(command, "--backoff", options.backoff, "Before the first restart; it then doubles");
  add_seconds(command, "--start-timeout", options.start_timeout,
              "For hosts to answer; a queue's time is free");
  add_seconds(command, "--grace", options.grace,
              "From SIGTERM until SIGKILL, for ranks to save their work");
  command.add_option("--log-dir", options.log_folder, "Also write rank-N.log there, on each host")
      ->type_name("DIR");
  command.add_option("--bind", options.bind, "auto (cores near each GPU), cores or none");
  command.add_flag("!--no-fold", options.fold, "Show every line, also if ranks repeat it");
  command.add_flag("!--no-torch-env", options.torch_env,
                   "Set none of torch.distributed's variables");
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
    return fail(errc::invalid_argument, "{}; see `shardwire {} --help`", problem.what(),
                command.get_name());
  }
  return {};
}

void add_launch(CLI::App& app, action& chosen, std::vector<std::string> program) {
  auto arguments = std::make_shared<launch_arguments>();
  arguments->options.program = std::move(program);
  auto& command = *app.add_subcommand("launch", "Run a program once for each rank of a mesh");
  command.add_option("--mesh", arguments->mesh, "Such as hosts=2,gpus=8")
      ->required()
      ->check(not_empty);
  add_launch_flags(command, arguments->options);
  command
      .add_option_function<std::string>(
          "--on-failure",
          [arguments](const std::string& what) { arguments->stops_on_failure = what == "stop"; },
          "What the others do when a rank fails for good; by default stop")
      ->check(CLI::IsMember({"stop", "continue"}));
  command.footer(
      "The program comes last: shardwire launch --mesh gpus=8 -- PROGRAM ARGUMENTS...\n"
      "With none, the ranks hold tensors for the REPL.");
  finish_command(command, chosen, [arguments](const settings& options, bool as_json) {
    return run_launch(*arguments, options, as_json);
  });
}

void add_top(CLI::App& app, action& chosen) {
  auto arguments = std::make_shared<top_arguments>();
  auto& command = *app.add_subcommand("top", "Show a mesh's traffic, memory and versions, live");
  command.add_option("NAME", arguments->name, "The mesh")->required();
  command.add_option("--interval", arguments->interval, "Seconds between two looks")
      ->check(number_in(0.05, 3600));
  command.add_flag("--once", arguments->once, "Print one table, as it does when not on a terminal");
  command.add_flag("--prometheus", arguments->prometheus, "Print Prometheus's text format once");
  finish_command(command, chosen, [arguments](const settings& options, bool as_json) {
    return run_top(*arguments, options, as_json);
  });
}

void add_logs(CLI::App& app, action& chosen) {
  auto arguments = std::make_shared<logs_arguments>();
  auto& command = *app.add_subcommand("logs", "Show a named mesh's output, also after its end");
  command.add_option("NAME", arguments->name, "The mesh")->check(not_empty)->required();
  command.add_option("-r,--rank", arguments->ranks, "Only these ranks, such as 0,4-7")
      ->type_name("RANKS")
      ->check(not_empty);
  command.add_option("-n,--tail", arguments->tail, "Only so many of each rank's last lines")
      ->type_name("LINES")
      ->check(number_in(0, 1e15));
  command.add_flag("-f,--follow", arguments->follows, "Go on showing lines until the ranks end");
  finish_command(command, chosen, [arguments](const settings& options, bool as_json) {
    return run_logs(*arguments, options, as_json);
  });
}

void add_stop(CLI::App& app, action& chosen) {
  auto name = std::make_shared<std::string>();
  auto grace = std::make_shared<duration>(proc_mesh::default_grace);
  auto& command = *app.add_subcommand("stop", "End a named mesh");
  command.add_option("NAME", *name, "The mesh")->check(not_empty)->required();
  add_seconds(command, "--grace", *grace,
              "From SIGTERM until SIGKILL, for ranks to save their work");
  command
      .add_flag_callback(
          "--force", [grace] { *grace = {}; }, "Send SIGKILL at once, also to cut a grace short")
      ->excludes("--grace");
  finish_command(command, chosen, [=](const settings& options, bool as_json) {
    return run_stop(*name, *grace, options, as_json);
  });
}

void add_by_name(CLI::App& command, action& chosen, decltype(run_ps)* run) {
  auto name = std::make_shared<std::string>();
  finish_command(command, chosen, [=](const settings& options, bool as_json) {
    return run(*name, options, as_json);
  });
  command.add_option("NAME", *name, "The mesh")->check(not_empty);
}

} // namespace

void add_mesh_commands(CLI::App& app, action& chosen, std::vector<std::string>& words) {
  add_launch(app, chosen,
             !words.empty() && words.front() == "launch" ? take_program(words)
                                                         : std::vector<std::string>{});
  auto& repl = *app.add_subcommand("repl", "Spawn meshes and send messages from a prompt");
  add_by_name(repl, chosen, run_repl);
  repl.get_option("--json")->group(""); // Hidden, and parsed only to be refused with a reason.
  add_by_name(*app.add_subcommand("ps", "List the named meshes, or the ranks of one"), chosen,
              run_ps);
  add_top(app, chosen);
  add_logs(app, chosen);
  add_stop(app, chosen);
  add_helper(app, chosen, "keeper", run_keeper);
  add_helper(app, chosen, "serve", [] { return serve_mesh(); });
}

expected<launch_arguments> parse_launch(std::vector<std::string> words) {
  launch_arguments arguments;
  arguments.options.program = take_program(words);
  CLI::App command{"", "launch"};
  command.add_option("MESH,--mesh", arguments.mesh)->required();
  add_launch_flags(command, arguments.options);
  SHARDWIRE_CHECK(parse_words(command, std::move(words)));
  return arguments;
}

expected<reshard_arguments> parse_reshard(std::vector<std::string> words) {
  reshard_arguments arguments;
  CLI::App command{"", "reshard"};
  add_reshard_flags(command, arguments);
  SHARDWIRE_CHECK(parse_words(command, std::move(words)));
  return arguments;
}

} // namespace shardwire
