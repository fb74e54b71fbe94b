#pragma once

// Reading JSON that people wrote.

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json.hpp>

#include "shardwire/base/error.hpp"

namespace shardwire {

using json = nlohmann::json;

/// Allows comments. An error's cause gives the line.
expected<json> parse_json(std::string_view text);

/// Reads UTF-8 or UTF-16, with or without a byte order mark. `what` names the file's role.
expected<json> read_json_file(const std::filesystem::path& path, std::string_view what);

/// Refuses anything but an object with only these keys, and suggests the nearest.
expected<void> check_keys(const json& object, const std::vector<std::string>& known);

/// The member, or null if there is none or `object` is no object.
const json& member(const json& object, const std::string& key);

/// Compact JSON text, with bytes that are not UTF-8 replaced.
std::string dump(const json& value);

/// The start of its text, in ASCII, for an error message.
std::string excerpt(const json& value);

} // namespace shardwire
