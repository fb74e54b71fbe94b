#pragma once

// What the programs `shardwire` and `shardwire-bench` have in common.

#include "shardwire/cli/flags.hpp"

namespace shardwire {

/// Adds a hidden command, for a process that the program starts by itself.
void add_helper(CLI::App& app, action& chosen, const std::string& name, const action& run);

/// Parsing makes the commands of `app` set `chosen`, which this then runs. It adds the helper that
/// is a rank of a reshard.
expected<void> parse_and_run(CLI::App& app, std::vector<std::string> words, const action& chosen);

/// The whole of `main`: prepares the process, gives `run` the arguments, and reports its failure.
int run_program(int argc, char** argv, expected<void> (*run)(std::vector<std::string> words));

} // namespace shardwire
