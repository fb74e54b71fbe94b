#pragma once

// A model's `config.json` is written by Python, whose JSON is wider than the standard's.

#include "shardwire/base/encoding/json.hpp"

namespace shardwire {

/// Takes a file's bytes. Of repeated keys the last counts. `Infinity`, `-Infinity`, `NaN`, numbers
/// too large for a double and transformers' `{"__float__": ...}` become floating numbers.
/// `origin` says, in an error, where the bytes are from.
expected<json> parse_config(std::string_view bytes, std::string_view origin);

expected<json> read_config_file(const std::filesystem::path& path);

} // namespace shardwire
