#include "shardwire/transport/tcp/small_read_connection.hpp"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include "shardwire/transport/tcp/frame.hpp"

namespace shardwire {
namespace {

bool is_fine(std::string_view bytes) {
  frame_status status;
  return decode(bytes.substr(0, frame_status::size), status) && status.ok();
}

/// A near owner gets time to wake. Otherwise it might never see the burst that makes it poll.
duration patience_for(int socket) {
  tcp_info info{};
  socklen_t size = sizeof info;
  bool is_near = ::getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size) == 0 &&
                 std::chrono::microseconds{info.tcpi_min_rtt} < poll_time;
  return is_near ? 4 * poll_time : poll_time;
}

} // namespace

bool small_read_connection::try_read(const batch::content& work) {
  std::unique_lock lock{mutex_, std::try_to_lock};
  if (work.bytes > max_small_read_bytes || !lock || is_closed_ || is_dialling_ || !pacing_.is_due())
    return false;
  if (!socket_) {
    dial();
    return false;
  }
  bool has_worked = pacing_.note(receive() && exchange(work));
  if (std::exchange(is_core_busy_, false))
    pacing_.note_busy_core();
  return has_worked;
}

void small_read_connection::close() {
  std::lock_guard lock{mutex_};
  is_closed_ = true;
  socket_.reset();
}

void small_read_connection::dial() {
  is_dialling_ = true;
  auto connected = [self = shared_from_this()](expected<connection> dialled) {
    std::lock_guard lock{self->mutex_};
    self->is_dialling_ = false;
    if (!dialled)
      self->pacing_.rest();
    self->received_ = self->answer_.size();
    if (!dialled || self->is_closed_)
      return;
    self->socket_ = std::move(dialled->socket);
    self->bytes_ = {self->socket_.get(), std::move(dialled->tls)};
    self->patience_ = patience_for(self->socket_.get());
  };
  context_.loop.post([self = shared_from_this(), connected] {
    if (!self->is_closed_)
      self->context_.door.dial(self->peer_, std::string{tcp_name}, connected);
  });
}

bool small_read_connection::exchange(const batch::content& work) {
  std::vector<frame_part> parts;
  parts.reserve(work.pieces.size());
  for (const auto& piece : work.pieces)
    parts.push_back(frame_part::of(piece, {0, piece.pattern.bytes()}));
  auto request = encode_request(frame_kind::small_read, parts);
  if (iovec whole{request.data(), request.size()};
      bytes_.send({&whole, 1}) != std::ssize(request)) {
    socket_.reset();
    return false;
  }
  answer_.resize(work.bytes + 2 * frame_status::size);
  received_ = 0;
  for (auto limit = std::chrono::steady_clock::now() + patience_; !receive();) {
    if (!socket_ || std::chrono::steady_clock::now() > limit)
      return false;
    is_core_busy_ = !give_way();
  }
  std::string_view rest{answer_};
  if (!is_fine(rest) || !is_fine(rest.substr(rest.size() - frame_status::size)))
    return false;
  unpack_into(work, reinterpret_cast<const std::byte*>(rest.data()) + frame_status::size);
  return true;
}

bool small_read_connection::receive() {
  if (received_ == answer_.size())
    return true;
  iovec rest{&answer_[received_], answer_.size() - received_};
  auto count = bytes_.receive({&rest, 1});
  if (count > 0)
    received_ += count;
  else if (count == 0 || (errno != EAGAIN && errno != EINTR))
    socket_.reset();
  if (received_ == frame_status::size && !is_fine(answer_)) // A refusal ends there.
    answer_.resize(received_);
  return received_ == answer_.size();
}

} // namespace shardwire
