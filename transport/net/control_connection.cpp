#include "shardwire/transport/net/control_connection.hpp"

#include <sys/socket.h>

#include <array>

#include "shardwire/transport/wire.hpp"

namespace shardwire {
namespace {

constexpr size_t header_size = 8;
constexpr size_t max_payload_size = 64 << 20;

/// One buffer, with room for one descriptor.
struct socket_message : msghdr {
  socket_message(char* data, size_t size) : msghdr{}, part{data, size} {
    msg_iov = &part;
    msg_iovlen = 1;
    msg_control = room.data();
    msg_controllen = room.size();
  }

  void attach(int file) {
    if (file < 0) {
      msg_controllen = 0;
      return;
    }
    auto* header = CMSG_FIRSTHDR(this);
    header->cmsg_len = CMSG_LEN(sizeof file);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(header), &file, sizeof file);
  }

  int attached() {
    int file = -1;
    if (auto* header = CMSG_FIRSTHDR(this);
        header != nullptr && header->cmsg_type == SCM_RIGHTS && header->cmsg_len > CMSG_LEN(0))
      std::memcpy(&file, CMSG_DATA(header), sizeof file);
    return file;
  }

  iovec part;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> room{};
};

error unreadable() {
  return {errc::protocol, "it sent an unreadable message; run one release on both sides"};
}

} // namespace

error connection_lost() {
  return {errc::peer_lost, "the connection was lost; check that the process is still running"};
}

void control_connection::start(receiver receive, std::function<void(const error&)> lost) {
  receive_ = std::move(receive);
  lost_ = std::move(lost);
  awaited_ = header_size;
  socket_.when_readable([self = shared_from_this()] { self->read_some(); });
}

void control_connection::read_some() {
  // Reading no further than the current frame keeps each descriptor with its own message.
  for (int reads = 0; reads < 64 && socket_; ++reads) {
    std::array<char, 16384> block; // NOLINT(*-member-init): filled by recvmsg.
    socket_message message{block.data(), std::min(block.size(), awaited_ - inbox_.size())};
    auto count = ::recvmsg(socket_.get(), &message, MSG_CMSG_CLOEXEC);
    if (count < 0 && (errno == EAGAIN || errno == EINTR))
      break;
    if (count <= 0)
      return lose(connection_lost());
    if (auto file = message.attached(); file >= 0)
      received_file_.reset(file);
    inbox_.append(block.data(), count);
    if (inbox_.size() == awaited_)
      deliver();
  }
  socket_.when_readable([self = shared_from_this()] { self->read_some(); });
}

void control_connection::deliver() {
  control_message message;
  uint32_t size = 0;
  wire_reader{inbox_}(message.type, size);
  if (size > max_payload_size)
    return lose(unreadable());
  awaited_ = header_size + size;
  if (inbox_.size() < awaited_)
    return;
  message.payload = std::exchange(inbox_, {}).substr(header_size);
  message.file = std::move(received_file_);
  awaited_ = header_size;
  if (auto receive = receive_; !receive(message)) // A copy, since it may close the connection.
    lose(unreadable());
}

void control_connection::send(control_type type, const std::string& payload, unique_fd file) {
  if (!socket_)
    return;
  outbox_.push_back({encode(type, payload), std::move(file)});
  if (outbox_.size() == 1)
    write_some();
}

void control_connection::write_some() {
  while (!outbox_.empty()) {
    auto& next = outbox_.front();
    socket_message message{next.bytes.data(), next.bytes.size()};
    message.attach(next.file.get());
    auto count = ::sendmsg(socket_.get(), &message, MSG_NOSIGNAL);
    if (count < 0 && (errno == EAGAIN || errno == EINTR))
      return socket_.when_writable([self = shared_from_this()] { self->write_some(); });
    if (count < 0) {
      // The peer hangs up in turn, and the loss is reported from there: never inside `send`.
      ::shutdown(socket_.get(), SHUT_WR);
      return outbox_.clear();
    }
    next.file.reset();
    if (next.bytes.erase(0, count).empty())
      outbox_.pop_front();
  }
}

void control_connection::close() {
  socket_.close();
  outbox_.clear();
  auto receive = std::exchange(receive_, {});
  auto lost = std::exchange(lost_, {});
}

void control_connection::lose(const error& reason) {
  auto lost = std::exchange(lost_, {});
  close();
  if (lost)
    lost(reason);
}

} // namespace shardwire
