#pragma once

#include "shardwire/net/sockets/event_loop.hpp"
#include "shardwire/net/sockets/tls_session.hpp"

namespace shardwire {

/// The bytes of a non-blocking socket, which it does not own, through TLS if that has been set up.
struct byte_stream {
  int socket = -1;
  std::shared_ptr<tls_session> tls;

  /// As `sendmsg` and `recvmsg`. Whoever has got `EAGAIN` from `send` must go on from the same
  /// byte.
  ssize_t send(std::span<const iovec> parts, int flags = 0) const;
  ssize_t receive(std::span<const iovec> parts) const;
};

/// A connection that the loop watches. Its reader also hears of the bytes that TLS has read ahead,
/// for which the socket would not wake it.
class watched_stream {
public:
  watched_stream(event_loop& loop, unique_fd socket, std::shared_ptr<tls_session> tls)
      : loop_(loop), socket_(loop, std::move(socket)), bytes_{socket_.get(), std::move(tls)} {}

  explicit operator bool() const { return static_cast<bool>(socket_); }
  int get() const { return socket_.get(); }
  const byte_stream& bytes() const { return bytes_; }

  /// Each runs its task once, unless the stream is closed first.
  void when_readable(task work);
  void when_writable(task work) { socket_.when_writable(std::move(work)); }

  void close();

private:
  event_loop& loop_;
  watched_fd socket_;
  byte_stream bytes_;
  timer ready_;
};

} // namespace shardwire
