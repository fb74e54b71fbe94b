#include "shardwire/cli/program.hpp"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <iostream>

namespace shardwire {
namespace {

/// Hidden, and no part of the interface.
void add_rank(CLI::App& app) {
  app.add_subcommand("rank")->group("")->callback(run_rank);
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

} // namespace

void add_helper(CLI::App& app, action& chosen, const std::string& name, const action& run) {
  app.add_subcommand(name)->group("")->callback([&chosen, run] { chosen = run; });
}

expected<void> parse_and_run(CLI::App& app, std::vector<std::string> words, const action& chosen) {
  auto example = app.get_subcommand(0)->get_name();
  bool is_launch = !words.empty() && words.front() == "launch";
  app.require_subcommand(0, 1);
  add_rank(app);
  try {
    std::reverse(words.begin(), words.end()); // As CLI11 takes them.
    app.parse(words);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return {};
  } catch (const CLI::ParseError& problem) {
    bool has_bare_program = is_launch && dynamic_cast<const CLI::ExtrasError*>(&problem) != nullptr;
    return fail(errc::invalid_argument, "{}; {}see --help", problem.what(),
                has_bare_program ? "put the program after --, or " : "");
  }
  if (!chosen)
    return fail(errc::invalid_argument, "name a command, such as {}; see --help", example);
  if (!app.get_subcommands().front()->get_group().empty()) // The hidden ones die of signals.
    catch_interrupts();
  return chosen();
}

int run_program(int argc, char** argv, expected<void> (*run)(std::vector<std::string> words)) {
  prepare_process();
  expected<void> outcome;
  try {
    outcome = run({argv + 1, argv + argc});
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

} // namespace shardwire
