#include "shardwire/cli/program.hpp"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <iostream>

#include <fmt/ranges.h>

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

option_outline outline_of(const CLI::Option& option) {
  option_outline outline{.description = option.get_description(), .heading = option.get_group()};
  for (const auto& name : option.get_snames())
    outline.names.push_back("-" + name);
  for (const auto& name : option.get_lnames())
    outline.names.push_back("--" + name);
  // CLI11 appends each validator's description to the value's name, as in "DEVICE:{cpu,cuda}".
  auto type = option.get_type_name();
  auto mark = type.find(":{");
  if (mark != std::string::npos)
    for (auto choice : split(std::string_view{type}.substr(mark + 2, type.size() - mark - 3), ','))
      outline.choices.emplace_back(choice);
  if (outline.names.empty()) {
    outline.names.push_back(option.get_name());
  } else if (option.get_expected_min() > 0) {
    outline.value = type.substr(0, mark);
    outline.default_value = option.get_default_str();
  }
  return outline;
}

command_outline outline_of(const CLI::App& app) {
  command_outline outline{app.get_name(), app.get_description()};
  for (const auto* option : app.get_options())
    if (!option->get_group().empty() && option != app.get_help_ptr())
      (option->nonpositional() ? outline.flags : outline.arguments).push_back(outline_of(*option));
  if (app.get_help_ptr() != nullptr)
    outline.flags.push_back({{"-h", "--help"},
                             "",
                             "Show this help",
                             outline.flags.empty() ? "Flags" : outline.flags.back().heading});
  for (const auto* command : app.get_subcommands([](const CLI::App*) { return true; }))
    if (!command->get_group().empty())
      outline.commands.push_back(outline_of(*command));
  return outline;
}

/// Such as "shardwire reshard".
std::string title_of(const CLI::App& command) {
  const auto* parent = command.get_parent();
  return (parent != nullptr ? parent->get_name() + " " : "") + command.get_name();
}

/// The known name that `word` is a slip for, as a question. Otherwise `fallback`.
std::string guess(const std::string& word, const std::vector<std::string>& known,
                  const std::string& fallback) {
  auto nearest = nearest_names(word, known, 1);
  return !nearest.empty() &&
                 edit_distance(word, nearest.front()) <= std::min<size_t>(word.size() / 3, 2)
             ? fmt::format("did you mean {}?", nearest.front())
             : fallback;
}

std::string explain_extra_word(const CLI::App& command, const std::string& word,
                               const std::string& see_help) {
  auto outline = outline_of(command);
  std::vector<std::string> known;
  if (word.starts_with('-')) {
    for (const auto& one : outline.flags)
      known.push_back(one.names.back());
    auto flag = word.substr(0, word.find('='));
    return fmt::format("`{}` has no flag {}; {}", title_of(command), flag,
                       guess(flag, known, see_help));
  }
  for (const auto& one : outline.commands)
    known.push_back(one.name);
  if (!known.empty())
    return fmt::format("there is no command '{}'; {}", word, guess(word, known, see_help));
  return fmt::format("the argument '{}' was not expected; {}{}", word,
                     command.get_name().ends_with("launch") ? "put the program after --, or " : "",
                     see_help);
}

} // namespace

CLI::Validator number_in(double least, double most) {
  return {[=](const std::string& text) {
            char* end = nullptr;
            auto number = std::strtod(text.c_str(), &end);
            return !text.empty() && *end == '\0' && number >= least && number <= most
                       ? std::string{}
                       : fmt::format("'{}' is not a number from {} to {}", text, least, most);
          },
          ""};
}

CLI::Validator whole_number_in(int64_t least, int64_t most) {
  return {[=](const std::string& text) {
            auto number = parse_integer(text);
            return number && *number >= least && *number <= most
                       ? std::string{}
                       : fmt::format("'{}' is not a whole number from {} to {}", text, least, most);
          },
          ""};
}

CLI::Validator one_of(const std::vector<std::string>& choices) {
  return offering(choices).operation([choices](const std::string& text) {
    return std::ranges::count(choices, text) > 0
               ? std::string{}
               : fmt::format("'{}' is not {}", text, alternatives(choices));
  });
}

CLI::Validator offering(const std::vector<std::string>& choices) {
  return {[](const std::string&) { return std::string{}; },
          fmt::format("{{{}}}", fmt::join(choices, ","))};
}

void set_help(CLI::App& command, const command_help& written) {
  command.description(std::string{written.summary});
  command.option_defaults()->group("Flags");
  command.formatter_fn([written](const CLI::App* shown, const std::string&, CLI::AppFormatMode) {
    return help_text(title_of(*shown), outline_of(*shown), written);
  });
}

CLI::App& add_command(CLI::App& app, const std::string& name, const command_help& written) {
  auto& command = *app.add_subcommand(name);
  set_help(command, written);
  return command;
}

unexpected explain_refusal(const CLI::App& app, const CLI::ParseError& problem) {
  auto named = app.get_subcommands();
  bool is_extra = dynamic_cast<const CLI::ExtrasError*>(&problem) != nullptr;
  const auto& command =
      named.empty() || (is_extra && app.remaining_size() > 0) ? app : *named.front();
  auto see_help = fmt::format("see `{} --help`", title_of(command));
  if (is_extra)
    for (const auto& word : command.remaining())
      if (word != "--")
        return fail(errc::invalid_argument, "{}", explain_extra_word(command, word, see_help));
  std::string_view text = problem.what();
  auto outline = outline_of(command);
  if (const auto* flag = outline.find_flag(text.substr(0, text.find(':')));
      flag != nullptr && !flag->value.empty() &&
      dynamic_cast<const CLI::ArgumentMismatch*>(&problem) != nullptr)
    return fail(errc::invalid_argument,
                "{0} has too few or too many values; write it once, as {0} {1}", flag->names.back(),
                flag->value);
  return fail(errc::invalid_argument, "{}; {}", text, see_help);
}

void add_helper(CLI::App& app, action& chosen, const std::string& name, const action& run) {
  app.add_subcommand(name)->group("")->callback([&chosen, run] { chosen = run; });
}

expected<void> parse_and_run(CLI::App& app, std::vector<std::string> words, const action& chosen) {
  if (!words.empty() && words.front() == complete_command) {
    std::cout << completions(outline_of(app), std::span{words}.subspan(1));
    return {};
  }
  app.require_subcommand(0, 1);
  add_rank(app);
  try {
    std::reverse(words.begin(), words.end()); // As CLI11 takes them.
    app.parse(words);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return {};
  } catch (const CLI::ParseError& problem) {
    return explain_refusal(app, problem);
  }
  if (!chosen)
    return fail(errc::invalid_argument, "name a command, such as {}; see `{} --help`",
                app.get_subcommand(0)->get_name(), app.get_name());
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
