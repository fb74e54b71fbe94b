#pragma once

#include <cstdint>
#include <string>

#include "shardwire/base/error.hpp"

namespace shardwire {

std::string random_bytes(size_t count);

/// Never 0.
uint64_t random_id();

/// A new secret, as printable text.
std::string make_token();

/// The secret that one user's processes share: `~/.config/shardwire/token`, made on first use.
expected<std::string> user_token();

} // namespace shardwire
