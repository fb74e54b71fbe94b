#pragma once

#include <sys/uio.h>

#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <string>

#include "shardwire/base/error.hpp"

struct ssl_st;

namespace shardwire {

/// TLS 1.3 on a non-blocking socket, which it does not own. Both sides prove a key that they share,
/// so there are no certificates. The traffic's keys come from a Diffie-Hellman exchange as well, so
/// a recording stays secret even if that key is learnt later. Thread-safe.
class tls_session {
public:
  enum class role : uint8_t { client, server };

  /// With `is_bulk` it reads ahead further, which takes memory and saves system calls.
  static expected<std::shared_ptr<tls_session>> create(int socket, role side, std::string key,
                                                       bool is_bulk);

  /// Takes the handshake as far as it goes. False means to call again once the socket is readable.
  expected<bool> advance_handshake();

  /// As `sendmsg`. After `EAGAIN` it may already have encrypted the first bytes, which the next
  /// call then counts without looking at them again.
  ssize_t send(std::span<const iovec> parts);

  /// As `recvmsg`. It fails with `EBADMSG`, and gives none of them, if bytes were changed on the
  /// way.
  ssize_t receive(std::span<const iovec> parts);

  /// Whether `receive` may give bytes although the socket has none.
  bool has_read_ahead() const;

private:
  void encrypt(std::span<const iovec> parts);
  bool flush();

  mutable std::mutex mutex_;
  int socket_ = -1;
  std::string key_;
  std::shared_ptr<ssl_st> ssl_;
  size_t flushed_ = 0;   ///< Of the ciphertext that waits.
  size_t encrypted_ = 0; ///< The plaintext that it stands for.
  size_t under_this_key_ = 0;
  bool is_drained_ = false;
  int receive_error_ = 0;
};

} // namespace shardwire
