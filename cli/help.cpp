#include "shardwire/cli/help.hpp"

#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "shardwire/base/encoding/text.hpp"

namespace shardwire {
namespace {

constexpr size_t help_columns = 80;

std::string option_entry(const option_outline& option) {
  constexpr size_t indent = 26;
  auto term = fmt::format("{}", fmt::join(option.names, ", "));
  if (!option.value.empty())
    term += " " + option.value;
  auto text = option.description + ".";
  if (!option.choices.empty())
    text += fmt::format(" Choices: {}.", alternatives(option.choices));
  if (!option.default_value.empty())
    text += fmt::format(" Default: {}.", option.default_value);
  return help_entry(term, text, indent);
}

} // namespace

const option_outline* command_outline::find_flag(std::string_view wanted) const {
  auto found = std::ranges::find_if(
      flags, [&](const option_outline& one) { return std::ranges::count(one.names, wanted) > 0; });
  return found != flags.end() ? &*found : nullptr;
}

const command_outline* command_outline::find_command(std::string_view wanted) const {
  auto found = std::ranges::find(commands, wanted, &command_outline::name);
  return found != commands.end() ? &*found : nullptr;
}

std::string help_text(const std::string& title, const command_outline& command,
                      const command_help& written) {
  auto text =
      fmt::format("{}.\n\nUsage: {} {}\n{}", written.summary, title, written.usage, written.about);
  if (!command.commands.empty())
    text += "\nCommands:\n";
  for (const auto& one : command.commands)
    text += help_entry(one.name, one.summary, 16);
  if (!command.arguments.empty())
    text += "\nArguments:\n";
  for (const auto& one : command.arguments)
    text += option_entry(one);
  std::vector<std::string> headings;
  for (const auto& one : command.flags)
    if (std::ranges::count(headings, one.heading) == 0)
      headings.push_back(one.heading);
  for (const auto& heading : headings) {
    text += fmt::format("\n{}:\n", heading);
    for (const auto& one : command.flags)
      if (one.heading == heading)
        text += option_entry(one);
  }
  return text.append(written.details);
}

std::string help_entry(std::string_view term, std::string_view text, size_t indent) {
  std::string entry;
  auto line = fmt::format("  {} ", term);
  for (auto word : split(text, ' ')) {
    bool is_first = entry.empty() && line.size() == term.size() + 3;
    if (is_first ? line.size() >= indent : line.size() + 1 + word.size() > help_columns) {
      entry += line.erase(line.find_last_not_of(' ') + 1) + '\n';
      line.clear();
    }
    line.resize(std::max(line.size() + 1, indent), ' ');
    line += word;
  }
  return entry + line + '\n';
}

std::string alternatives(const std::vector<std::string>& choices) {
  std::string text;
  for (size_t i = 0; i < choices.size(); ++i)
    text.append(i == 0 ? "" : i + 1 < choices.size() ? ", " : " or ").append(choices[i]);
  return text;
}

} // namespace shardwire
