#pragma once

// Where a process of a job on several hosts listens, if nobody has said.

#include <string>
#include <vector>

namespace shardwire {

/// A value for the setting `listen`: the addresses from which this host reaches `hosts`, which may
/// include itself. It is the wildcard if none of them leads anywhere but to loopback or to a bridge
/// for containers. Names are looked up, so it may block for as long as the resolver does.
std::string listen_toward(const std::vector<std::string>& hosts);

/// Puts this host's fastest interface on a private network first, if that is faster than those of
/// `listen`. A launcher often comes through a slow management port, which bulk data should avoid.
std::string with_fastest_interface(const std::string& listen);

} // namespace shardwire
