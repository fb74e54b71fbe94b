#include "shardwire/transport/tcp/tcp_stream.hpp"

#include <sys/socket.h>

#include <algorithm>

namespace shardwire {

std::shared_ptr<tcp_stream> tcp_stream::open(const backend_context& context, connection dialled,
                                             std::shared_ptr<listener> channel) {
  auto result = std::make_shared<tcp_stream>(context, std::move(dialled), std::move(channel));
  result->await_status(stage::first_status);
  result->wait_to_receive();
  return result;
}

tcp_stream::tcp_stream(const backend_context& context, connection dialled,
                       std::shared_ptr<listener> channel)
    : loop_(context.loop),
      workers_(context.workers),
      socket_(context.loop, std::move(dialled.socket), std::move(dialled.tls)),
      channel_(std::move(channel)) {}

bool tcp_stream::is_writing() const {
  return std::ranges::any_of(frames_, [](const frame& one) { return one.way == direction::write; });
}

void tcp_stream::send_next_frame(tcp_job& from) {
  auto& cut = frames_.emplace_back(frame{&from, from.work->way, from.piece});
  std::vector<frame_part> parts;
  while (!from.fully_cut() && parts.size() < max_frame_parts &&
         cut.bytes < from.work->chunk_bytes) {
    const auto& piece = *from.work->pieces[from.piece];
    auto size = from.is_confirming ? 0 : piece.pattern.bytes();
    byte_range range{from.position,
                     std::min(size, from.position + from.work->chunk_bytes - cut.bytes)};
    parts.push_back(frame_part::of(piece, range));
    cut.bytes += range.size();
    from.position = range.end < size ? range.end : 0;
    from.piece += range.end < size ? 0 : 1;
  }
  request_.reset(encode_request(from.kind, parts));
  auto& bytes = cut.way == direction::read ? cut.landing : request_;
  for (size_t i = 0; i < parts.size(); ++i)
    bytes.add(from.work->pieces[cut.first_piece + i]->local.data(), parts[i].pattern.reversed(),
              parts[i].range);
  ++from.frames_in_flight;
  finish_sending();
}

void tcp_stream::finish_sending() {
  auto result = request_.send(socket_.bytes());
  is_sending_ = result != io_result::done;
  if (result == io_result::lost)
    return lose_connection();
  if (result == io_result::blocked)
    socket_.when_writable([self = shared_from_this()] {
      self->finish_sending();
      if (auto channel = self->channel_)
        channel->send();
    });
}

void tcp_stream::forget(const tcp_job& ended) {
  for (auto& one : frames_)
    if (one.job == &ended) {
      std::lock_guard lock{landing_mutex_};
      one.job = nullptr;
      one.landing.detach();
    }
}

void tcp_stream::close() {
  {
    std::lock_guard lock{landing_mutex_};
    is_closed_ = true;
  }
  socket_.close();
  frames_.clear();
  channel_.reset();
}

void tcp_stream::lose_connection() {
  if (auto channel = channel_)
    channel->lose_connection();
}

void tcp_stream::await_status(stage next) {
  stage_ = next;
  status_.reset(std::string(frame_status::size, '\0'));
}

void tcp_stream::wait_to_receive() {
  if (!socket_)
    return;
  // Waking for every packet would cost both ends more than the copy.
  constexpr int bytes_worth_waking = 512 << 10;
  // TLS may hold a part of a record, which the socket then lacks.
  auto fewest = socket_.bytes().tls ? 2 * bytes_worth_waking : bytes_worth_waking;
  bool is_bulk = stage_ == stage::bytes && frames_.front().landing.remaining() >= fewest;
  if (int wanted = is_bulk ? bytes_worth_waking : 1; wanted != std::exchange(low_water_, wanted))
    ::setsockopt(socket_.get(), SOL_SOCKET, SO_RCVLOWAT, &wanted, sizeof wanted);
  socket_.when_readable([self = shared_from_this()] { self->receive(); });
}

void tcp_stream::receive() {
  // A bounded turn, so that other connections and deadlines get theirs.
  for (int steps = 0; steps < 6 && socket_; ++steps) {
    auto* oldest = stage_ == stage::bytes ? &frames_.front() : nullptr;
    if (oldest != nullptr && oldest->bytes > 0 && has_only_parallel_jobs())
      return receive_on_worker();
    if (!note_received((oldest != nullptr ? oldest->landing : status_).receive(socket_.bytes())))
      break;
  }
  wait_to_receive();
}

bool tcp_stream::has_only_parallel_jobs() const {
  return std::ranges::all_of(
      frames_, [](const frame& one) { return one.job != nullptr && one.job->is_parallel; });
}

void tcp_stream::receive_on_worker() {
  workers_.post([self = shared_from_this(), &landing = frames_.front().landing,
                 socket = socket_.bytes()]() mutable {
    std::unique_lock lock{self->landing_mutex_};
    auto result = self->is_closed_ ? io_result::lost : landing.receive(socket);
    lock.unlock();
    auto& loop = self->loop_;
    loop.post([self = std::move(self), result] {
      if (self->socket_)
        self->note_received(result) ? self->receive() : self->wait_to_receive();
    });
  });
}

bool tcp_stream::note_received(io_result result) {
  if (result == io_result::blocked)
    return false;
  if (result == io_result::lost || frames_.size() <= (is_sending_ ? 1U : 0U)) {
    lose_connection();
    return false;
  }
  advance();
  return true;
}

void tcp_stream::advance() {
  if (stage_ == stage::bytes)
    return await_status(stage::last_status);
  frame_status status;
  wire_reader{status_.head()}(status);
  if (stage_ == stage::first_status && status.ok() && frames_.front().way == direction::read) {
    stage_ = stage::bytes;
    return;
  }
  auto done = std::move(frames_.front());
  frames_.pop_front();
  await_status(stage::first_status);
  auto channel = channel_;
  channel->answered(done, status);
  channel->send();
}

} // namespace shardwire
