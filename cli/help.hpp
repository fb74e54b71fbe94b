#pragma once

// What `--help` and shell completion know of the command line. program.cpp reads it from CLI11's
// definitions, so that neither can drift from them, and neither has to compile CLI11.

#include <string>
#include <string_view>
#include <vector>

namespace shardwire {

/// The written part of a command's help. Each lies in a `*_help.hpp` beside its command.
/// `about` and `details` are printed as they are: they begin and end with a line break, and have
/// at most 80 columns.
struct command_help {
  std::string_view summary; ///< One line, which the list of commands shows too.
  std::string_view usage;   ///< What follows the command's name.
  std::string_view about;   ///< Comes before the flags.
  std::string_view details; ///< Comes after them: examples, rules, exit statuses and JSON keys.
};

/// A flag, or a positional argument.
struct option_outline {
  std::vector<std::string> names; ///< Such as "-r" and "--rank", or "MODEL".
  std::string value;              ///< Such as "RANKS". Empty if the flag takes no value.
  std::string description;
  std::string heading;
  std::vector<std::string> choices;
  std::string default_value;
};

/// It leaves out what is hidden.
struct command_outline {
  std::string name;
  std::string summary;
  std::vector<option_outline> arguments;
  std::vector<option_outline> flags;
  std::vector<command_outline> commands;

  /// Null if there is none of that name.
  const option_outline* find_flag(std::string_view wanted) const;
  const command_outline* find_command(std::string_view wanted) const;
};

/// The whole output of `--help`. `title` is such as "shardwire reshard".
std::string help_text(const std::string& title, const command_outline& command,
                      const command_help& written);

/// An entry of a list: `term`, and from column `indent` on `text`, wrapped to 80 columns.
std::string help_entry(std::string_view term, std::string_view text, size_t indent);

/// Such as "bash, zsh or fish".
std::string alternatives(const std::vector<std::string>& choices);

} // namespace shardwire
