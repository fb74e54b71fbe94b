#pragma once

#include "shardwire/cli/help.hpp"

namespace shardwire {

inline constexpr command_help main_help{
    .summary = "Move tensors between processes, and run and inspect the jobs that do",
    .usage = "COMMAND [ARGUMENTS] [FLAGS]",
    .about = R"help(
`shardwire COMMAND --help` explains one command. A mesh is a group of processes,
called ranks, that are arranged along named dimensions, such as dp=2,tp=4.
)help",
    .details = R"help(
Examples:
  # Check what works on this host.
  shardwire doctor
  # Cut a model into one file for each of four tensor-parallel ranks.
  shardwire reshard Qwen3-8B --to tp=4 --out tp4

Settings:
  A setting is taken from the first of these that has it: the flags --transport
  and --set; a variable such as SHARDWIRE_LISTEN; the JSON file that --config or
  SHARDWIRE_CONFIG names; the default. The token cannot be given with --set,
  because other users can read a command line. Use SHARDWIRE_TOKEN.

Output:
  Results go to standard output, and errors to standard error. With --json,
  standard output is one JSON object. If the command fails, that object has the
  message as `error`, and its category, such as invalid_argument, as `kind`.

  Work that takes more than half a second shows a progress bar on standard
  error, if that is a terminal and TERM is not dumb.

Exit status:
  0  Success.
  1  A failure at run time, such as a rank that died or a full disk.
  2  Bad input, or something that was asked for is unavailable on this host.

  A command that is cut short by SIGINT, SIGTERM or SIGHUP cleans up, and then
  ends by that signal.
)help",
};

inline constexpr std::string_view bench_summary = "Measure Shardwire's speed on this host";

inline constexpr command_help completion_help{
    .summary = "Print a script that sets up Tab completion in a shell",
    .usage = "SHELL",
    .about = R"help(
Tab then completes commands, flags, the choices of flags, the keys of settings
after --set, the names of meshes, and files. The script asks the shardwire
program each time, so it stays correct after an upgrade.
)help",
    .details = R"help(
Examples:
  # For bash, add this line to ~/.bashrc.
  source <(shardwire completion bash)
  # For zsh, add this line to ~/.zshrc, after compinit.
  source <(shardwire completion zsh)
  # For fish, add this line to ~/.config/fish/config.fish.
  shardwire completion fish | source

Exit status:
  0  The script was printed.
  2  The shell is missing or unknown.
)help",
};

} // namespace shardwire
