#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "shardwire/base/error.hpp"

namespace shardwire {

struct endpoint {
  std::string host;
  uint16_t port = 0;

  /// Reads "host", "host:port", "::1" or "[::1]:port".
  static expected<endpoint> parse(std::string_view text);

  bool is_loopback() const;
  bool operator==(const endpoint&) const = default;
  static void fields(auto& self, auto& visit) { visit(self.host, self.port); }
};

/// One life of one runtime, and where to reach it.
struct peer_id {
  /// Random, and new at every start. When dialling, 0 accepts whoever listens at the endpoints.
  uint64_t incarnation = 0;
  std::vector<endpoint> endpoints;
  /// Names its loopback network, or is 0. A refusal on another loopback says nothing about it.
  uint64_t network = 0;

  /// Reads what `to_string` gives, or just "host:port".
  static expected<peer_id> parse(std::string_view text);

  bool operator==(const peer_id&) const = default;
  static void fields(auto& self, auto& visit) {
    visit(self.incarnation, self.endpoints, self.network);
  }
};

std::string to_string(const endpoint& where);

/// Such as "127.0.0.1:40123/9f2c61d07b5e8a34".
std::string to_string(const peer_id& peer);

/// An error with `is_peer_gone` set. Use it only where the peer, or its host, has said that it has
/// ended. A lost connection, silence or a failure on this side leaves that open.
error proof_of_end(errc code, std::string cause);

} // namespace shardwire
