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

/// Frames that a connection reads itself.
namespace ring_frame {
enum : uint32_t { offer = UINT32_MAX - 2, offer_heard, wake };
}

/// So that only a busy connection pays for a ring.
constexpr uint64_t messages_before_a_ring = 128;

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
    if (count <= 0) {
      auto reason = count < 0 && errno == EBADMSG ? changed_on_the_way() : connection_lost();
      run_ready(); // The peer's last words may be in the ring.
      return lose(reason);
    }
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
  run_ready(); // What the ring has from before this message,
  ++received_on_socket_;
  hand_on(message);
  run_ready(); // and what was waiting for it.
  attend_to_ring();
}

void framed_connection::hand_on(framed_message& message) {
  auto receive = receive_; // A copy, since it may close the connection.
  if (receive &&
      !(message.type >= ring_frame::offer ? hear_about_rings(message) : receive(message)))
    lose(unreadable_message());
}

void framed_connection::allow_rings() {
  allows_rings_ = !socket_.bytes().tls && path_within_host(socket_.get(), 0) != 0;
}

void framed_connection::attend_to_ring() {
  if (!allows_rings_ || !socket_)
    return;
  if (received_on_socket_ == messages_before_a_ring && (ring_in_ = message_ring::create()))
    send(ring_frame::offer, encode(ring_in_->where()));
  if (ring_in_ && !is_polled_)
    loop_.poll_while_awake(shared_from_this());
}

bool framed_connection::hear_about_rings(const framed_message& message) {
  if (message.type == ring_frame::offer_heard && ring_in_) {
    ring_in_->withdraw_address();
    if (!decode(message.payload, allows_rings_))
      return false;
  }
  if (message.type != ring_frame::offer)
    return true;
  message_ring::address where;
  if (!decode(message.payload, where))
    return false;
  if (std::lock_guard lock{sending_}; allows_rings_ && !ring_out_)
    ring_out_ = message_ring::open(where);
  send(ring_frame::offer_heard, encode(ring_out_ != nullptr));
  return true;
}

bool framed_connection::run_ready() {
  constexpr int most = 64; // More than a ring holds, and so all that was there at the start.
  int taken = 0;
  for (; taken < most && ring_in_ && socket_; ++taken) {
    auto next = ring_in_->read(received_on_socket_);
    if (!next)
      break;
    framed_message message{next->type, std::move(next->payload)};
    hand_on(message);
  }
  return taken > 0;
}

void framed_connection::set_polled(bool is_polled) {
  ring_in_->set_polled(is_polled_ = is_polled);
}

void framed_connection::send(uint32_t type, const std::string& payload, unique_fd file) {
  std::lock_guard lock{sending_};
  if (!file && write_to_ring(type, payload))
    return;
  ++sent_on_socket_;
  enqueue({encode(type, payload), std::move(file)});
}

void framed_connection::send_all(uint32_t type, const std::vector<std::string>& payloads) {
  std::lock_guard lock{sending_};
  if (payloads.size() == 1 && write_to_ring(type, payloads.front()))
    return;
  wire_writer writer;
  for (const auto& one : payloads)
    writer(type, one);
  sent_on_socket_ += payloads.size();
  enqueue({std::move(writer.bytes)});
}

bool framed_connection::write_to_ring(uint32_t type, const std::string& payload) {
  if (!ring_out_ || !socket_ || !ring_out_->write(sent_on_socket_, type, payload))
    return false;
  if (!ring_out_->is_polled()) {
    ++sent_on_socket_;
    enqueue({encode(uint32_t{ring_frame::wake}, std::string{})});
  }
  return true;
}

void framed_connection::enqueue(outgoing next) {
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
  if (ring_in_)
    set_polled(false);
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
