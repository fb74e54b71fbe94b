#pragma once

#include <string>
#include <vector>

#include "shardwire/base/error.hpp"
#include "shardwire/net/sockets/subnet.hpp"

namespace shardwire {

struct interface_address {
  std::string interface;
  std::string host; ///< In numbers, with no scope.
  bool is_ipv6 = false;
  bool reaches_others = false; ///< Its interface is up, and it is neither loopback nor link-local.
  subnet network;              ///< The address itself, with its mask's length.
};

/// Every IP address of this process's network namespace, in the kernel's order.
std::vector<interface_address> own_addresses();

/// The rate of an interface's link in Mbit/s, or 0 if its driver does not say.
uint32_t megabits_of(const std::string& interface);

/// Where other hosts may reach a wildcard listener, the likeliest first. It is never empty.
///
/// InfiniBand interfaces come first, since they are the fastest. Bridges for containers and virtual
/// machines count only where there is nothing else, since every host has the same address on them.
/// `wanted` replaces those rules, as the setting `interfaces`.
expected<std::vector<std::string>> hosts_to_advertise(bool with_ipv6, const std::string& wanted);

} // namespace shardwire
