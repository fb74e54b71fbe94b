#include "shardwire/net/sockets/framed_connection.hpp"

#include <linux/sockios.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <array>

#include "shardwire/base/encoding/wire.hpp"
#include "shardwire/net/sockets/sockets.hpp"

namespace shardwire {
namespace {

constexpr size_t header_size = 8;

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

error changed_on_the_way() {
  return {errc::peer_lost,
          "a message failed TLS's integrity check, so the connection was ended; find what changes "
          "traffic between the two hosts"};
}

} // namespace

error connection_lost() {
  return {errc::peer_lost, "the connection was lost; check that the process is still running"};
}

framed_connection::framed_connection(event_loop& loop, connection proved)
    : loop_(loop),
      socket_(loop, std::move(proved.socket), std::move(proved.tls)),
      can_carry_files_(is_unix_socket(socket_.get())) {}

void framed_connection::start(receiver receive, std::function<void(const error&)> lost) {
  receive_ = std::move(receive);
  lost_ = std::move(lost);
  awaited_ = header_size;
  socket_.when_readable([self = shared_from_this()] { self->read_some(); });
}

void framed_connection::read_some() {
  for (int reads = 0; reads < 64 && socket_; ++reads) {
    std::array<char, 16384> block; // NOLINT(*-member-init): filled by recvmsg.
    // Reading no further than the current frame keeps each descriptor with its own message.
    auto wanted = std::min(block.size(), can_carry_files_ ? awaited_ - inbox_.size() : SIZE_MAX);
    socket_message message{block.data(), wanted};
    auto count = can_carry_files_ ? ::recvmsg(socket_.get(), &message, MSG_CMSG_CLOEXEC)
                                  : socket_.bytes().receive({&message.part, 1});
    if (count < 0 && (errno == EAGAIN || errno == EINTR))
      break;
    if (count <= 0)
      return lose(count < 0 && errno == EBADMSG ? changed_on_the_way() : connection_lost());
    if (auto file = message.attached(); file >= 0)
      received_file_.reset(file);
    for (std::string_view rest{block.data(), static_cast<size_t>(count)};
         !rest.empty() && socket_;) {
      auto part = rest.substr(0, awaited_ - inbox_.size());
      rest.remove_prefix(part.size());
      if (inbox_.append(part).size() == awaited_)
        deliver();
    }
    if (static_cast<size_t>(count) < wanted)
      break;
  }
  socket_.when_readable([self = shared_from_this()] { self->read_some(); });
}

void framed_connection::deliver() {
  framed_message message;
  uint32_t size = 0;
  wire_reader{inbox_}(message.type, size);
  if (size > max_payload_size)
    return lose(unreadable_message());
  awaited_ = header_size + size;
  if (inbox_.size() < awaited_)
    return;
  message.payload = std::exchange(inbox_, {}).substr(header_size);
  message.file = std::move(received_file_);
  awaited_ = header_size;
  if (auto receive = receive_; !receive(message)) // A copy, since it may close the connection.
    lose(unreadable_message());
}

void framed_connection::send(uint32_t type, const std::string& payload, unique_fd file) {
  enqueue({encode(type, payload), std::move(file)});
}

void framed_connection::send_all(uint32_t type, const std::vector<std::string>& payloads) {
  wire_writer writer;
  for (const auto& one : payloads)
    writer(type, one);
  enqueue({std::move(writer.bytes)});
}

void framed_connection::enqueue(outgoing next) {
  std::lock_guard lock{sending_};
  if (!socket_)
    return;
  outbox_.push_back(std::move(next));
  unsent_bytes_ += outbox_.back().bytes.size();
  if (outbox_.size() == 1)
    write_some();
}

bool framed_connection::is_flushed() const {
  int unacknowledged = 0;
  ::ioctl(socket_.get(), SIOCOUTQ, &unacknowledged);
  return unsent_bytes_ == 0 && unacknowledged == 0;
}

void framed_connection::write_some() {
  while (!outbox_.empty()) {
    auto& next = outbox_.front();
    socket_message message{&next.bytes[next.sent], next.bytes.size() - next.sent};
    message.attach(next.file.get());
    auto count = can_carry_files_ ? ::sendmsg(socket_.get(), &message, MSG_NOSIGNAL)
                                  : socket_.bytes().send({&message.part, 1});
    if (count < 0 && (errno == EAGAIN || errno == EINTR))
      return write_later();
    if (count < 0) {
      // The peer hangs up in turn, and the loss is reported from there: never inside `send`.
      ::shutdown(socket_.get(), SHUT_WR);
      return outbox_.clear();
    }
    unsent_bytes_ -= count;
    next.file.reset();
    next.sent += count;
    if (next.sent == next.bytes.size())
      outbox_.pop_front();
  }
}

void framed_connection::write_later() {
  loop_.post([self = shared_from_this()] {
    self->socket_.when_writable([self] {
      std::lock_guard lock{self->sending_};
      self->write_some();
    });
  });
}

void framed_connection::close() {
  {
    std::lock_guard lock{sending_};
    socket_.close();
    outbox_.clear();
  }
  auto receive = std::exchange(receive_, {});
  auto lost = std::exchange(lost_, {});
}

void framed_connection::lose(const error& reason) {
  auto lost = std::exchange(lost_, {});
  close();
  if (lost)
    lost(reason);
}

} // namespace shardwire
