// The REPL's loop, its help and its completion.

#include <poll.h>

#include <iostream>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/base/system/line_reader.hpp"
#include "shardwire/cli/repl/line_editor.hpp"
#include "shardwire/cli/repl/repl_help.hpp"
#include "shardwire/cli/repl/session.hpp"

namespace shardwire::repl {
namespace {

expected<json> help(session& own, std::string_view rest);

expected<json> quit(session& own, std::string_view) {
  own.is_over = true;
  return json{};
}

/// Each group has a heading in `help`.
const std::vector<std::pair<std::string_view, std::vector<command>>>& command_groups() {
  static const std::vector<std::pair<std::string_view, std::vector<command>>> all{
      {"Meshes", mesh_commands()},
      {"Actors", actor_commands()},
      {"Tensors", tensor_commands()},
      {"Embedding tables", table_commands()},
      {"The store", store_commands()},
      {"The prompt",
       {{"help", "[COMMAND]", "Explain the commands", help}, {"quit", "", "Leave", quit}}}};
  return all;
}

const std::vector<command>& all_commands() {
  static const auto all = [] {
    std::vector<command> list;
    for (const auto& [heading, group] : command_groups())
      list.insert(list.end(), group.begin(), group.end());
    return list;
  }();
  return all;
}

std::vector<std::string> command_names() {
  std::vector<std::string> names;
  for (const auto& one : all_commands())
    names.emplace_back(one.name);
  return names;
}

expected<command> find_command(std::string_view name) {
  for (const auto& one : all_commands())
    if (one.name == (name == "exit" ? "quit" : name))
      return one;
  return fail(errc::invalid_argument, "there is no command '{}'; {}", name,
              suggest(name, command_names(), ""));
}

std::string usage_of(const command& one) {
  return fmt::format("{}{}{}", one.name, one.usage.empty() ? "" : " ", one.usage);
}

void list_commands() {
  const char* gap = "";
  for (const auto& [heading, group] : command_groups()) {
    std::cout << std::exchange(gap, "\n") << heading << ":\n";
    for (const auto& one : group)
      std::cout << help_entry(usage_of(one), one.help, 42);
  }
  std::cout << syntax_help;
}

expected<json> help(session&, std::string_view rest) {
  if (rest.empty()) {
    list_commands();
    return json{};
  }
  SHARDWIRE_TRY(found, find_command(rest));
  std::cout << fmt::format("{}.\n\nUsage: {}\n", found.help, usage_of(found));
  for (const auto& [name, details] : command_details)
    if (name == found.name)
      std::cout << details;
  return json{};
}

/// Removes a leading `NAME =`, and gives the name.
std::string take_assignment(std::string_view& line) {
  auto name = trim(line.substr(0, line.find('=')));
  if (name.starts_with('$'))
    name.remove_prefix(1);
  if (line.find('=') == std::string_view::npos || name.empty() ||
      !std::all_of(name.begin(), name.end(),
                   [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; }))
    return {};
  line = trim(line.substr(line.find('=') + 1));
  return std::string{name};
}

expected<json> evaluate(session& own, std::string_view line) try {
  if (!line.empty() &&
      std::string_view{"${[\"-0123456789"}.find(line.front()) != std::string_view::npos)
    return parse_value(line, own.values).map([](const json& value) {
      std::cout << show(value) << '\n';
      return value;
    });
  SHARDWIRE_TRY(found, find_command(take_word(line)));
  return found.run(own, line);
} catch (const std::exception& problem) {
  return fail(errc::limit, "{}; try something smaller", problem.what());
}

expected<void> execute(session& own, std::string_view line) {
  line = trim(line);
  if (line.empty() || line.starts_with('#'))
    return {};
  auto name = take_assignment(line);
  auto value = evaluate(own, line);
  std::cout.flush();
  return value.map([&](json& result) {
    if (!name.empty())
      own.values[name] = std::move(result);
  });
}

std::vector<std::string> complete(const session& own, std::string_view line) {
  auto word = std::string{line.substr(line.find_last_of(' ') + 1)};
  line.remove_suffix(word.size());
  take_assignment(line);
  auto name = take_word(line);
  std::vector<std::string> choices;
  if (auto dollar = word.rfind('$'); dollar != std::string::npos) {
    for (const auto& [variable, value] : own.values)
      choices.push_back(word.substr(0, dollar + 1) + variable);
    return choices;
  }
  if (name.empty() || name == "help")
    return command_names();
  if (name == "attach")
    return mesh_names();
  if (!own.current || !line.empty())
    return {};
  if (auto start = word.find_last_of("[,");
      start != std::string::npos && word.find(']') == std::string::npos) {
    for (const auto& dimension : own.current->shape().names)
      choices.push_back(word.substr(0, start + 1) + dimension + "=");
    return choices;
  }
  bool wants_endpoint =
      find_command(name) && find_command(name)->usage.find("ENDPOINT") != std::string_view::npos;
  for (const auto& actor : own.current->list_actors()
                               .get(std::chrono::seconds{1})
                               .value_or(std::vector<actor_summary>{})) {
    auto stem =
        word.starts_with(actor.name + "[") ? word.substr(0, word.find(']') + 1) : actor.name;
    if (name == "stop")
      choices.push_back(actor.name);
    for (const auto& [endpoint, parameters] :
         wants_endpoint ? actor.endpoints : decltype(actor.endpoints){})
      choices.push_back(fmt::format("{}.{}", stem, endpoint));
  }
  return choices;
}

expected<void> run_script(session& own) {
  constexpr size_t longest_line = 64 << 20;
  line_reader reader{longest_line};
  expected<void> outcome;
  int number = 0;
  auto each = [&](std::string line) {
    if (number++ == 0 && line.starts_with("\xEF\xBB\xBF"))
      line.erase(0, 3);
    if (outcome && !own.is_over && line.size() > longest_line)
      outcome = fail(errc::invalid_argument,
                     "line {} is over 64 MiB long; split it into shorter lines", number);
    if (outcome && !own.is_over && !(outcome = execute(own, line)))
      outcome = fail(outcome.error().code, "line {}: {}", number, to_string(outcome.error()));
  };
  while (outcome && !own.is_over) {
    if (!check_interrupt())
      return fail(errc::cancelled, "interrupted");
    pollfd input{STDIN_FILENO, POLLIN, 0};
    if (::poll(&input, 1, 50) > 0 && reader.read(STDIN_FILENO, each) == line_reader::outcome::ended)
      break;
  }
  return outcome;
}

int64_t ranks_that_would_end(const session& own) {
  int64_t count = 0;
  for (const auto& mesh : own.owned)
    for (const auto& rank : mesh.states())
      count += rank.has_ended() ? 0 : 1;
  return count;
}

void run_prompt(session& own, line_editor& editor) {
  std::cout << "Type `help` for the commands.\n";
  bool has_asked = false;
  while (!own.is_over && resume_after_interrupt()) {
    auto line =
        editor.read(!own.current ? "shardwire> "
                                 : (own.current->name().empty() ? to_string(own.current->shape())
                                                                : own.current->name()) +
                                       "> ");
    if (!line) {
      auto count = ranks_that_would_end(own);
      if (count == 0 || !resume_after_interrupt() || std::exchange(has_asked, true))
        return;
      std::cout << fmt::format(
          "Leaving ends {} rank{} spawned here. Leave? Press Ctrl-D again, or Enter to stay.\n",
          count, count == 1 ? "" : "s");
      continue;
    }
    has_asked = false;
    if (auto done = execute(own, *line); !done)
      std::cerr << "error: " + printable(to_string(done.error())) + "\n";
  }
}

} // namespace
} // namespace shardwire::repl

namespace shardwire {

expected<void> run_repl(const std::string& name, const settings& options, bool as_json) {
  if (as_json)
    return fail(errc::invalid_argument, "the REPL prints text; leave out --json");
  SHARDWIRE_TRY(wire, start_own_runtime(options));
  repl::session own{*wire, options, print_output};
  std::shared_ptr<repl::line_editor> editor;
  if (::isatty(STDIN_FILENO) == 1 && ::isatty(STDOUT_FILENO) == 1) {
    editor = std::make_shared<repl::line_editor>(
        [&own](const std::string& line) { return repl::complete(own, line); });
    own.output = [editor](const output_line& line) {
      editor->say(text_for_stream(line, STDOUT_FILENO));
    };
  }
  if (!name.empty())
    SHARDWIRE_CHECK(repl::execute(own, "attach " + name));
  if (!editor)
    return repl::run_script(own);
  repl::run_prompt(own, *editor);
  return {};
}

} // namespace shardwire
