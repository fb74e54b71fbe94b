#pragma once

// The command line's parts that several commands share. CLI11 compiles slowly: include this
// sparingly.
//
// `--help` and completion are made from the definitions. A flag's `type_name` names its value, its
// `default_str` is shown as its default, and `offering` or `one_of` lists its choices. Give other
// validators no description, and end no flag's description with a full stop.

#include <CLI/CLI.hpp>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/cli/commands.hpp"
#include "shardwire/cli/completion.hpp"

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
                    "--set cannot take the token, because other users can read a command line; use "
                    "SHARDWIRE_TOKEN");
      SHARDWIRE_CHECK(options.set(trim(key), change.substr(key.size() + 1)));
    }
    if (!transport.empty())
      SHARDWIRE_CHECK(options.set("transport", transport));
    return options;
  }
};

using action = std::function<expected<void>()>;

inline const CLI::Validator not_empty{
    [](const std::string& value) { return value.empty() ? "the value is empty" : ""; }, ""};

CLI::Validator number_in(double least, double most);
CLI::Validator whole_number_in(int64_t least, int64_t most);

/// Refuses any value but these.
CLI::Validator one_of(const std::vector<std::string>& choices);

/// Lists choices and refuses nothing, for a value that the command checks itself.
CLI::Validator offering(const std::vector<std::string>& choices);

/// Gives a program or a command its help.
void set_help(CLI::App& command, const command_help& written);
CLI::App& add_command(CLI::App& app, const std::string& name, const command_help& written);

/// Adds the common flags, and makes `chosen` run the command if it is the one named.
inline void finish_command(CLI::App& command, action& chosen,
                           std::function<expected<void>(const settings&, bool as_json)> run) {
  auto flags = std::make_shared<common_flags>();
  command.option_defaults()->group("Common flags");
  command.add_option("--transport", flags->transport, "The back end that moves tensors")
      ->type_name("BACKEND")
      ->check(offering({"auto", "shm", "verbs", "libfabric", "tcp"}))
      ->default_str("the setting `transport`");
  command.add_option("--config", flags->config, "Read settings from this JSON file")
      ->type_name("FILE")
      ->check(not_empty);
  command.add_option("--set", flags->changes, "Change one setting. May be repeated")
      ->type_name(setting_value)
      ->allow_extra_args(false);
  command.add_flag("--json", flags->as_json, "Print one JSON object instead of text");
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
                  "A Hugging Face folder, a .safetensors file, or a folder of rank files. It may "
                  "be quantised")
      ->required()
      ->check(not_empty);
  command.add_option("--from", request.from, "How the source ranks shard the model")
      ->type_name("LAYOUT")
      ->check(not_empty)
      ->default_str("one rank holds it all");
  command.add_option("--to", request.to, "How the destination ranks shard the model")
      ->type_name("LAYOUT")
      ->required()
      ->check(not_empty);
  command.add_option("--dtype", request.type, "Convert the floating-point tensors to this dtype")
      ->type_name("DTYPE")
      ->check(not_empty)
      ->check(offering({"bf16", "f16", "f32", "f64"}));
  std::vector<std::string> formats;
  for (const auto& one : all_quant_formats())
    formats.emplace_back(one.name);
  command.add_option("--quantize", request.quantize, "Quantise the linear layers to this format")
      ->type_name("FORMAT")
      ->check(not_empty)
      ->check(offering(formats));
  command
      .add_option("--heads", request.heads,
                  "The numbers of query heads and of key/value heads, such as 32,8, if config.json "
                  "does not give them")
      ->type_name("QUERY,KV")
      ->delimiter(',')
      ->expected(2)
      ->allow_extra_args(false)
      ->check(whole_number_in(1, 1 << 20));
}

inline void add_repeat(CLI::App& command, int& repeat) {
  command
      .add_option("--repeat", repeat, "Move all the bytes this many times, and time each repeat")
      ->type_name("N")
      ->check(whole_number_in(1, 1'000'000))
      ->capture_default_str();
}

inline void add_device(CLI::App& command, std::string& device) {
  command
      .add_option("--device", device,
                  "Where the ranks keep their shards. With cuda, the ranks take the GPUs in turn")
      ->type_name("DEVICE")
      ->check(one_of({"cpu", "cuda"}))
      ->capture_default_str();
}

inline void add_reshard_flags(CLI::App& command, reshard_arguments& arguments) {
  add_request(command, arguments.request);
  command.get_option("--from")->default_str(
      "one rank, or for rank files an even spread over several");
  command.get_option("--to")->required(false); // `run_reshard` knows when it is needed.
  command
      .add_option("--out", arguments.out,
                  "Write the result to this folder, which must be absent or empty. Without it, the "
                  "model is only moved and verified")
      ->type_name("DIR")
      ->check(not_empty);
  command
      .add_option("--format", arguments.format,
                  "What --out gets: a file for each rank, or one Hugging Face folder")
      ->type_name("FORMAT")
      ->check(one_of({"ranks", "hf"}))
      ->capture_default_str();
  command
      .add_option("--max-shard-size", arguments.max_shard_size,
                  "With --format hf, the most tensor bytes in one file. A larger tensor gets a "
                  "file of its own")
      ->type_name("SIZE")
      ->check(not_empty)
      ->default_str("5GB");
  add_repeat(command, arguments.repeat);
  add_device(command, arguments.request.device);
}

/// Takes the program that `launch` is given out of `words`.
void add_mesh_commands(CLI::App& app, action& chosen, std::vector<std::string>& words);

} // namespace shardwire
