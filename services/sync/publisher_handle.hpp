#pragma once

#include <string>
#include <string_view>

#include "shardwire/net/peer.hpp"

namespace shardwire {

/// Names a publisher. It is a plain value: send it in a message or as bytes.
struct publisher_handle {
  peer_id owner;
  /// Random, and new for every publisher. With 0 the handle follows `name` through restarts.
  uint64_t id = 0;
  std::string name;

  /// Whichever publisher has that name at that address, now or after a restart.
  static publisher_handle named(peer_id address, std::string name);

  static expected<publisher_handle> from_bytes(std::string_view bytes);
  std::string to_bytes() const;

  bool operator==(const publisher_handle&) const = default;
  static void fields(auto& self, auto& visit) { visit(self.owner, self.id, self.name); }
};

} // namespace shardwire
