#pragma once

/// ### The token
///
/// Every connection starts with both sides proving that they have the same secret, the token,
/// without sending it. By default one user's processes share a random token in
/// `~/.config/shardwire/token`, which is refused unless it belongs to that user and nobody else has
/// access. The setting `token`, usually given as `SHARDWIRE_TOKEN`, replaces it.
///
/// Whoever records a handshake can try guesses at the token offline, so make it random, as with
/// `openssl rand -hex 16`. With a token of fewer than 16 characters, a runtime neither listens nor
/// connects beyond loopback. The token is never a flag. Launchers pass it on standard input, and
/// hide it in the output of ranks.
///
/// Whoever has the token is trusted. An RDMA key or a mapping opens a whole segment, neighbouring
/// tensors included, so rights and bounds guard only against mistakes.
///
/// ### What is encrypted
///
/// | Traffic between hosts | By default | With `encrypt=all` |
/// |---|---|---|
/// | Messages, calls, handles, leases, and the setting up of RDMA | TLS 1.3 | TLS 1.3 |
/// | Tensors over TCP, including those in large messages | No | TLS 1.3 |
/// | Tensors over RDMA (verbs or libfabric) | No | No |
///
/// A pickle of more than 4 MiB, not counting its tensors, travels as a tensor does. It is loaded
/// only if it has the SHA-256 that came with the call. A back end of your own is encrypted only if
/// it asks for that with `backend::carries`.
///
/// RDMA packets show both the data and the keys that a NIC obeys, so use RDMA only on a fabric that
/// you trust. On any other network, set `transport=tcp` and `encrypt=all`. Otherwise anyone on the
/// path can read and change tensors.
///
/// TLS needs no certificates. Its pre-shared key is derived from the token for each connection, and
/// is combined with a Diffie-Hellman exchange, so a recording stays secret even if the token leaks
/// later. A message that was changed on the way ends its connection, and is never acted on.
///
/// If the two sides' settings differ, the stricter one counts, so `encrypt=off` works only where
/// both have it. Within one host the default leaves TLS out, but only if both ends see the same
/// socket: a tunnel or a proxy on loopback gets TLS.
///
/// Shardwire adds no route to the middleman of your CAF actor system. What you send to an actor
/// from `caf::openssl::remote_actor` still goes through CAF's own TLS.
///
/// ### What a stranger gets
///
/// A runtime listens on TCP, on loopback unless it is told otherwise, and on one abstract Unix
/// socket for shared memory. In a job on several hosts it listens on the interfaces of that job.
/// Any other Python process that starts ranks on other hosts, or sends them a large message,
/// listens on every address unless `listen` is set. Each connection starts with the same handshake,
/// of a fixed size.
///
/// - A stranger who sends nothing gets a greeting with the wire version and a random number. The
///   connection is closed after `connect_timeout`.
/// - Garbage or a wrong token gets a refusal. Only 96 bytes are read, and none of them is a length.
/// - A recorded handshake gets a refusal, since the random number is new.
///
/// At most 512 connections that have not proved the token are kept, or half of `ulimit -n` if that
/// is less. The oldest is closed to make room. A process with the token that is turned away like
/// this connects again after a random pause, up to seven times.
///
/// Another user of the same host gets no file descriptor and no mapping even with the token, and so
/// has to use the network back ends. A peer with another wire version gets an error that names both
/// versions.

#include <map>
#include <memory>
#include <string>

#include "shardwire/base/settings.hpp"
#include "shardwire/net/auth/handshake.hpp"
#include "shardwire/net/sockets/sockets.hpp"

namespace shardwire {

/// Makes and accepts every connection of a runtime, and hands it on once the token is proved.
/// A connection's purpose picks its handler. Only `self` may be used off the loop.
class gateway {
public:
  using handler = std::function<void(connection)>;

  explicit gateway(event_loop& loop) : loop_(loop) {}

  expected<void> open(const settings& options);

  /// Also accepts on a Unix socket, over which descriptors can be passed.
  expected<void> open_unix();

  /// Stops listening, and fails the connections that are still being made.
  void close();

  const peer_id& self() const { return self_; }

  /// Where it listens, which the setting `advertise` does not change.
  const std::vector<endpoint>& listening() const { return listening_; }

  /// An empty handler ends the service, which tells later diallers that this runtime has ended.
  void serve(const std::string& purpose, handler accepted);

  /// Says what the connections of a purpose carry. Without this they never get TLS.
  void protect(const std::string& purpose, traffic carries) { services_[purpose].second = carries; }

  void dial(const peer_id& peer, const std::string& purpose, callback<connection> done);
  void dial_unix(const peer_id& peer, const std::string& purpose, const callback<connection>& done);

private:
  void greet(unique_fd socket);
  void dial_any(const peer_id& peer, const std::string& purpose, callback<connection> done,
                int tries = 0);
  void dial_locally(const peer_id& peer, const std::string& purpose,
                    const callback<connection>& done, int tries);
  /// If the peer turns this dialler away, `again` runs after a pause in place of `done`.
  void prove(unique_fd socket, uint64_t wanted, const std::string& purpose,
             callback<connection> done, int tries, task again);
  error explain(error failure, const peer_id& peer) const;

  event_loop& loop_;
  peer_id self_;
  std::vector<endpoint> listening_;
  credentials own_;
  duration timeout_{};
  std::vector<std::shared_ptr<listener>> tcp_;
  std::shared_ptr<listener> unix_;
  std::map<std::string, std::pair<handler, traffic>> services_;
  /// Ways to abandon what is under way, oldest first: for strangers, and for all else.
  std::map<uint64_t, task> unproved_;
  std::map<uint64_t, task> attempts_;
  uint64_t last_attempt_ = 0;
};

} // namespace shardwire
