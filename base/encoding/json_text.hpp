#pragma once

// The steps of `read_json_file`, for JSON that comes from elsewhere or has other rules.

#include "shardwire/base/encoding/json.hpp"

namespace shardwire {

/// Up to 256 MiB. `what` names the file's role.
expected<std::string> read_file_bytes(const std::filesystem::path& path, std::string_view what);

/// JSON in any Unicode encoding, with or without a byte order mark, as UTF-8 for the parser.
expected<std::string> decode_json_text(std::string_view bytes);

enum class repeated_keys : uint8_t { refuse, keep_last };

expected<json> parse_json_with(std::string_view text, repeated_keys repeats);

} // namespace shardwire
