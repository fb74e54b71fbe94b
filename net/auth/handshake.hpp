#pragma once

// Both sides prove the token before anything else is read. Three messages of fixed size:
//
//   acceptor: magic, version, nonce
//   dialler:  purpose, its incarnation, the incarnation it wants, the connection's id, the path as
//             it sees it, its setting `encrypt`, nonce, HMAC of all so far
//   acceptor: verdict, its incarnation, HMAC of all so far
//
// The dialler proves first, so a stranger who dials sees no HMAC to guess the token from.
//
// The verdict says whether TLS follows. Its key is one more HMAC of the three messages, so it
// belongs to this connection alone. Unless `encrypt` is "all", TLS is left out where both ends see
// the same path within one host, since nothing can then be between them. A tunnel or a proxy makes
// their views differ.

#include <memory>
#include <string>

#include "shardwire/net/sockets/connection.hpp"
#include "shardwire/net/sockets/event_loop.hpp"

namespace shardwire {

/// Whether the accepting side takes connections for a purpose.
enum class service_state : uint8_t { offered, not_offered, ended };

struct service_terms {
  service_state state = service_state::not_offered;
  traffic carries = traffic::plain;
};

/// The error for a peer that has said that its runtime is ending.
error runtime_gone();

struct credentials {
  std::string token;
  uint64_t incarnation = 0;
  uint64_t network = 0;                ///< As in `peer_id`.
  traffic encrypts = traffic::control; ///< The last kind that this side wants encrypted.
};

/// One side of the exchange above. It lives on the loop, and calls `done` once, by the timeout.
class handshake : public std::enable_shared_from_this<handshake> {
public:
  static constexpr size_t max_purpose_length = 16;

  handshake(event_loop& loop, unique_fd socket, credentials own, duration timeout,
            callback<connection> done);

  /// `wanted` is the incarnation that must answer, or 0 for any.
  void dial(std::string purpose, uint64_t wanted);
  void accept(std::function<service_terms(const std::string& purpose)> terms_of);
  void abandon(const error& reason);

  /// Whether the acceptor hung up after its greeting, as it does to make room for other diallers.
  bool was_turned_away() const { return was_turned_away_; }

private:
  void answer_greeting(uint64_t wanted);
  void read_verdict();
  void judge_request(const std::function<service_terms(const std::string&)>& terms_of);
  bool needs_tls(traffic carries, traffic encrypts, uint64_t path) const;
  void start_tls(tls_session::role side, traffic carries);
  void advance_tls();

  /// Appends exactly `count` bytes to the transcript, and so never takes what follows.
  void receive(size_t count, task next);
  bool send(const std::string& bytes);
  std::string proof(std::string_view role, std::string_view bytes) const;
  bool ends_with_proof(std::string_view role) const;
  void lose_peer();
  void finish(expected<void> outcome);

  watched_fd socket_;
  credentials own_;
  duration timeout_;
  timer deadline_;
  callback<connection> done_;
  std::string transcript_;
  connection result_;
  bool was_turned_away_ = false;
};

} // namespace shardwire
