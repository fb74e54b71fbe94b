#pragma once

/// The addresses of runtimes. These are plain values, and no function here uses the network.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "shardwire/base/error.hpp"

namespace shardwire {

/// A host and a TCP port.
struct endpoint {
  /// A host name, or an IPv4 or IPv6 address without brackets.
  std::string host;
  /// The port, or 0 if none was given.
  uint16_t port = 0;

  /// Reads "host", "host:port", "::1" or "[::1]:port". Fails with `errc::invalid_argument` if the
  /// host is empty or the port is not a number from 0 to 65535.
  static expected<endpoint> parse(std::string_view text);

  /// Whether `host` is "localhost" or "::1", or begins with "127.". Names are not resolved.
  bool is_loopback() const;
  bool operator==(const endpoint&) const = default;
  /// Internal.
  static void fields(auto& self, auto& visit) { visit(self.host, self.port); }
};

/// Identifies one runtime, and says where to reach it. A process that restarts has a new identity,
/// even at the same host and port, so an old address or handle never reaches the new process by
/// mistake.
struct peer_id {
  /// A random number that the runtime draws when it starts. In an address to connect to, 0 accepts
  /// whichever runtime listens at the endpoints.
  uint64_t incarnation = 0;
  /// Where the runtime listens, in order of preference.
  std::vector<endpoint> endpoints;
  /// Identifies the runtime's host and network namespace, or is 0 if that is unknown. It tells a
  /// peer whether a loopback endpoint means its own loopback. `to_string` leaves it out.
  uint64_t network = 0;

  /// Reads what `to_string` gives, or just "host:port", which leaves `incarnation` at 0. Fails with
  /// `errc::invalid_argument` if the text has another form or an endpoint has no port.
  static expected<peer_id> parse(std::string_view text);

  bool operator==(const peer_id&) const = default;
  /// Internal.
  static void fields(auto& self, auto& visit) {
    visit(self.incarnation, self.endpoints, self.network);
  }
};

/// The endpoint as "host:port", with an IPv6 address in brackets.
std::string to_string(const endpoint& where);

/// The endpoints with commas between, then the incarnation in hexadecimal unless it is 0, such as
/// "127.0.0.1:40123/9f2c61d07b5e8a34".
std::string to_string(const peer_id& peer);

/// Internal. An error with `is_peer_gone` set. Use it only in the cases that are listed there,
/// since callers take steps on it that cannot be undone: a volume drops a dead home's blobs, and a
/// dead mesh loses its name.
error proof_of_end(errc code, std::string cause);

} // namespace shardwire
