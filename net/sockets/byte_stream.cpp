#include "shardwire/net/sockets/byte_stream.hpp"

#include <sys/socket.h>

namespace shardwire {
namespace {

msghdr message_of(std::span<const iovec> parts) {
  msghdr message{};
  message.msg_iov = const_cast<iovec*>(parts.data());
  message.msg_iovlen = parts.size();
  return message;
}

} // namespace

ssize_t byte_stream::send(std::span<const iovec> parts, int flags) const {
  auto message = message_of(parts);
  return tls ? tls->send(parts) : ::sendmsg(socket, &message, MSG_NOSIGNAL | flags);
}

ssize_t byte_stream::receive(std::span<const iovec> parts) const {
  auto message = message_of(parts);
  return tls ? tls->receive(parts) : ::recvmsg(socket, &message, 0);
}

void watched_stream::when_readable(task work) {
  if (bytes_.tls && bytes_.tls->has_read_ahead())
    ready_ = {loop_, {}, std::move(work)};
  else
    socket_.when_readable(std::move(work));
}

void watched_stream::close() {
  ready_ = {};
  bytes_ = {};
  socket_.close();
}

} // namespace shardwire
