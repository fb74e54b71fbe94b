#include "shardwire/transport/tcp/frame.hpp"

#include <sys/socket.h>

#include "shardwire/transport/iovec_list.hpp"

namespace shardwire {
namespace {

constexpr int64_t filler_size = 64 << 10;

std::byte* filler(bool sending) {
  static std::array<std::byte, filler_size> zeros{};
  thread_local std::vector<std::byte> discarded(filler_size);
  return sending ? zeros.data() : discarded.data();
}

} // namespace

bool frame_part::fits(int64_t buffer_size) const {
  geometry bytes{dtype::u8, {}, {}, offset};
  for (const auto& loop : pattern.loops) {
    if (loop.count < 1)
      return false;
    bytes.shape.push_back(loop.count);
    bytes.strides.push_back(loop.source_stride);
  }
  auto starts = bytes.hull();
  int64_t total = 0;
  if (!starts || pattern.run < 0 || __builtin_mul_overflow(bytes.elements(), pattern.run, &total) ||
      range.begin < 0 || range.begin > range.end || range.end > total)
    return false;
  return total == 0 || (starts->begin >= 0 && starts->end - 1 <= buffer_size - pattern.run);
}

void frame_stream::reset(std::string head) {
  *this = {};
  head_ = std::move(head);
}

void frame_stream::add(std::byte* first, const copy_pattern& pattern, byte_range range) {
  if (range.size() > 0)
    parts_.push_back({first, pattern.packed(), range});
  remaining_ += range.size();
}

void frame_stream::detach() {
  parts_.clear();
  next_part_ = 0;
}

io_result frame_stream::send(int socket) {
  return move(socket, true);
}

io_result frame_stream::receive(int socket) {
  return move(socket, false);
}

io_result frame_stream::move(int socket, bool sending) {
  while (head_done_ < head_.size() || remaining_ > 0) {
    iovec_list list;
    if (head_done_ < head_.size())
      list.add(&head_[head_done_], head_.size() - head_done_);
    if (next_part_ == parts_.size() && remaining_ > 0)
      list.add(filler(sending), std::min(remaining_, filler_size));
    for (auto i = next_part_; i < parts_.size() && !list.full(); ++i)
      for (run_cursor cursor{parts_[i].pattern, parts_[i].range}; !cursor.done() && !list.full();) {
        auto run = cursor.peek();
        list.add(parts_[i].first + run.source, run.length);
        cursor.advance(run.length);
      }
    msghdr message{};
    message.msg_iov = list.data();
    message.msg_iovlen = list.size();
    auto count =
        sending ? ::sendmsg(socket, &message, MSG_NOSIGNAL) : ::recvmsg(socket, &message, 0);
    if (count <= 0)
      return count < 0 && (errno == EAGAIN || errno == EINTR) ? io_result::blocked
                                                              : io_result::lost;
    consume(count);
  }
  return io_result::done;
}

void frame_stream::consume(int64_t bytes) {
  auto of_head = std::min<int64_t>(bytes, std::ssize(head_) - static_cast<int64_t>(head_done_));
  head_done_ += of_head;
  bytes -= of_head;
  remaining_ -= bytes;
  while (bytes > 0 && next_part_ < parts_.size()) {
    auto& range = parts_[next_part_].range;
    auto taken = std::min(bytes, range.size());
    range.begin += taken;
    bytes -= taken;
    if (range.size() == 0)
      ++next_part_;
  }
}

} // namespace shardwire
