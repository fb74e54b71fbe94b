#pragma once

// Listening and dialling with Boost.Asio. Everything runs on the loop.

#include <memory>
#include <string>
#include <vector>

#include "shardwire/net/peer.hpp"
#include "shardwire/net/sockets/event_loop.hpp"

namespace shardwire {

/// Accepts connections until it is destroyed.
class listener {
public:
  using handler = std::function<void(unique_fd)>;

  /// `interfaces` is as the setting.
  static expected<std::shared_ptr<listener>> on_tcp(event_loop& loop, const endpoint& where,
                                                    handler accepted,
                                                    const std::string& interfaces = {});

  /// In the abstract Unix namespace, which has no files to leave behind.
  static expected<std::shared_ptr<listener>> on_unix(event_loop& loop, const std::string& name,
                                                     handler accepted);

  virtual ~listener() = default;

  /// Where peers can reach a TCP listener: for a wildcard, the address of each interface.
  std::vector<endpoint> endpoints;
};

/// The wildcard that covers IPv4, and IPv6 too if this host has it.
std::string any_address();

bool is_unix_socket(int socket);

/// The address of this end of a TCP connection, in numbers.
std::string local_host_of(int socket);

/// Names a TCP connection whose two ends are in one network namespace, of which `network` is the
/// name. Both ends get the same number. It is 0 for a connection that leaves the namespace.
uint64_t path_within_host(int socket, uint64_t network);

struct dialled_socket {
  unique_fd socket;
  size_t endpoint = 0; ///< Which of them answered.
};

/// Tries the endpoints in order, without waiting for slow ones, and keeps the first that connects.
/// A failure has `is_peer_gone` if every address refused. The returned task abandons the attempt.
task dial_tcp(event_loop& loop, const std::vector<endpoint>& endpoints, duration timeout,
              callback<dialled_socket> done);

expected<unique_fd> dial_unix(const std::string& name);

} // namespace shardwire
