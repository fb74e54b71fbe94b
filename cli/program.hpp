#pragma once

// What the programs `shardwire` and `shardwire-bench` have in common.

#include "shardwire/cli/flags.hpp"

namespace shardwire {

/// Adds a hidden command, for a process that the program starts by itself.
void add_helper(CLI::App& app, action& chosen, const std::string& name, const action& run);

/// Words what CLI11 has refused in the command line of `app`, with a cause and a fix.
unexpected explain_refusal(const CLI::App& app, const CLI::ParseError& problem);

/// Parsing makes the commands of `app` set `chosen`, which this then runs. It adds the helper that
/// is a rank of a reshard, and answers `__complete`.
expected<void> parse_and_run(CLI::App& app, std::vector<std::string> words, const action& chosen);

/// The whole of `main`: prepares the process, gives `run` the arguments, and reports its failure.
int run_program(int argc, char** argv, expected<void> (*run)(std::vector<std::string> words));

} // namespace shardwire
