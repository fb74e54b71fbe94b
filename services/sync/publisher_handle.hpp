#pragma once

#include <string>
#include <string_view>

#include "shardwire/net/peer.hpp"

namespace shardwire {

/// Tells a subscriber where to find a publisher. It is a plain value that keeps nothing alive: send
/// it in a CAF message, or as bytes by any other means. It becomes stale when the publisher closes
/// or its process ends, unless it was made by `named`.
struct publisher_handle {
  /// The address of the publisher's runtime.
  peer_id owner;
  /// A random number that is new for every publisher. It is 0 in a handle made by `named`.
  uint64_t id = 0;
  /// The publisher's option `name`, which may be empty.
  std::string name;

  /// A handle for whichever publisher has the option `name` at `address`, now or after a restart. A
  /// pull waits for that publisher to appear. Only the host and port of `address` count, so a
  /// restarted process must listen on the same ones.
  static publisher_handle named(peer_id address, std::string name);

  /// Reads the result of `to_bytes`. Fails with `errc::invalid_argument` if the bytes are damaged
  /// or are something else, and with `errc::protocol` if they are in another release's format.
  static expected<publisher_handle> from_bytes(std::string_view bytes);

  /// The handle as bytes, with a format version and a checksum.
  std::string to_bytes() const;

  bool operator==(const publisher_handle&) const = default;

  /// Internal.
  static void fields(auto& self, auto& visit) { visit(self.owner, self.id, self.name); }
};

} // namespace shardwire
