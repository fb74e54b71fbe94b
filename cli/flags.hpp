#pragma once

// The command line's parts that several commands share. CLI11 compiles slowly: include this
// sparingly.

#include <cmath>

#include <CLI/CLI.hpp>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/cli/commands.hpp"

namespace shardwire {

/// The flags that every command has.
struct common_flags {
  std::string config;
  std::vector<std::string> changes;
  std::string transport;
  bool as_json = false;

  expected<settings> resolve() const {
    SHARDWIRE_TRY(options, settings::from_environment(config));
    for (std::string_view change : changes) {
      auto key = change.substr(0, change.find('='));
      if (key == change)
        return fail(errc::invalid_argument, "--set {} has no value; write KEY=VALUE", change);
      if (trim(key) == "token")
        return fail(errc::invalid_argument,
                    "other users can read a command line; use SHARDWIRE_TOKEN");
      SHARDWIRE_CHECK(options.set(trim(key), change.substr(key.size() + 1)));
    }
    if (!transport.empty())
      SHARDWIRE_CHECK(options.set("transport", transport));
    return options;
  }
};

using action = std::function<expected<void>()>;

inline const CLI::Validator not_empty{
    [](const std::string& value) { return value.empty() ? "it is empty" : ""; }, ""};

/// NaN would pass a plain range.
inline CLI::Validator number_in(double least, double most) {
  CLI::Validator is_number{
      [](const std::string& value) {
        return std::isnan(std::strtod(value.c_str(), nullptr)) ? "it is not a number" : "";
      },
      ""};
  return is_number & CLI::Range(least, most);
}

/// Adds the common flags, and makes `chosen` run the command if it is the one named.
inline void finish_command(CLI::App& command, action& chosen,
                           std::function<expected<void>(const settings&, bool as_json)> run) {
  auto flags = std::make_shared<common_flags>();
  command.add_option("--transport", flags->transport,
                     "auto, shm, verbs, libfabric or tcp; `plan` takes auto for verbs");
  command.add_option("--config", flags->config, "A JSON file of settings")
      ->type_name("FILE")
      ->check(not_empty);
  command.add_option("--set", flags->changes, "Change one setting")
      ->type_name("KEY=VALUE")
      ->allow_extra_args(false);
  command.add_flag("--json", flags->as_json, "Print one JSON object");
  command.callback([&chosen, flags, run = std::move(run)] {
    chosen = [=] {
      return flags->resolve().and_then(
          [&](const auto& options) { return run(options, flags->as_json); });
    };
  });
}

inline void add_request(CLI::App& command, reshard_request& request) {
  command
      .add_option("MODEL", request.model,
                  "A .safetensors file, or a folder of a model or of rank files")
      ->required()
      ->check(not_empty);
  command.add_option("--from", request.from, "The sources' layout; by default one rank")
      ->type_name("LAYOUT")
      ->check(not_empty);
  command.add_option("--to", request.to, "The destinations' layout")
      ->type_name("LAYOUT")
      ->required()
      ->check(not_empty);
  command.add_option("--dtype", request.type, "Narrow floating tensors, as to bf16 or fp16")
      ->type_name("DTYPE")
      ->check(not_empty);
  command
      .add_option(
          "--quantize", request.quantize,
          "Quantise the linear layers: fp8_block, fp8_tensor, fp8_channel, mxfp8, mxfp4 or nvfp4")
      ->type_name("FORMAT")
      ->check(not_empty);
  command
      .add_option("--heads", request.heads, "Attention heads, if config.json does not give them")
      ->type_name("QUERY,KV")
      ->delimiter(',')
      ->expected(2)
      ->allow_extra_args(false)
      ->check(CLI::Range(1, 1 << 20));
  command.footer(
      "LAYOUT is a shorthand of dp, fsdp, tp, ep and pp such as dp=2,tp=4, or a JSON file.\n"
      "FILE.json:tp=8 changes a size of the file's mesh.");
}

inline void add_repeat(CLI::App& command, int& repeat) {
  command.add_option("--repeat", repeat, "How often to move all the bytes")
      ->check(CLI::Range(1, 1'000'000))
      ->capture_default_str();
}

inline void add_device(CLI::App& command, std::string& device) {
  command.add_option("--device", device, "Where the shards are; ranks take the GPUs in turn")
      ->check(CLI::IsMember({"cpu", "cuda"}))
      ->capture_default_str();
}

inline void add_reshard_flags(CLI::App& command, reshard_arguments& arguments) {
  add_request(command, arguments.request);
  command.get_option("--to")->required(false); // `run_reshard` knows when it is needed.
  command.add_option("--out", arguments.out, "An absent or empty folder for the result")
      ->type_name("DIR")
      ->check(not_empty);
  command
      .add_option("--format", arguments.format,
                  "rank-N.safetensors for each rank, or one Hugging Face folder with no --to")
      ->check(CLI::IsMember({"ranks", "hf"}))
      ->capture_default_str();
  command
      .add_option("--max-shard-size", arguments.max_shard_size,
                  "Of each file of a Hugging Face folder; by default 5GB")
      ->type_name("SIZE")
      ->check(not_empty);
  add_repeat(command, arguments.repeat);
  add_device(command, arguments.request.device);
}

/// Takes the program that `launch` is given out of `words`.
void add_mesh_commands(CLI::App& app, action& chosen, std::vector<std::string>& words);

} // namespace shardwire
