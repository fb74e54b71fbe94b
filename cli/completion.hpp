#pragma once

// Shell completion. Each shell's script only passes the words typed so far to the hidden command
// `shardwire __complete WORDS...`, and shows its answer. No script evaluates a word or an answer.

#include <span>

#include "shardwire/base/error.hpp"
#include "shardwire/cli/help.hpp"

namespace shardwire {

inline constexpr std::string_view complete_command = "__complete";

/// The names of values that complete to the named meshes, and to the keys of settings.
inline constexpr const char* mesh_argument = "NAME";
inline constexpr const char* setting_value = "KEY=VALUE";

std::vector<std::string> completion_shells();

/// `shardwire completion SHELL`.
expected<void> print_completion_script(const std::string& shell);

/// The answer of `__complete`. The last of `words` is the one to complete, and may be empty.
///
/// The line "files" leaves the word to the shell. The line "words" is followed by a line for each
/// candidate: the whole word, and perhaps a tab and a description.
std::string completions(const command_outline& program, std::span<const std::string> words);

} // namespace shardwire
