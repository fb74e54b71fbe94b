#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

namespace shardwire {

/// An IPv6 address, or an IPv4 one that is mapped into IPv6, as in a RoCE port's GID.
using ip_address = std::array<uint8_t, 16>;

std::optional<ip_address> parse_ip_address(std::string_view text);

/// How many bits two addresses share from their start.
int common_bits(const ip_address& left, const ip_address& right);

struct subnet {
  ip_address address{};
  int bits = 0; ///< Of the 128, so 96 more than an IPv4 subnet is written with.

  /// Reads such as "10.2.0.0/16" or "fd00::/64".
  static std::optional<subnet> parse(std::string_view text);

  bool contains(const ip_address& other) const { return common_bits(address, other) >= bits; }
};

} // namespace shardwire
