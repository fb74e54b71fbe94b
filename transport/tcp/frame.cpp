#include "shardwire/transport/tcp/frame.hpp"

#include <sys/socket.h>

namespace shardwire {
namespace {

constexpr int64_t filler_size = 64 << 10;

std::byte* filler(bool sending) {
  static std::array<std::byte, filler_size> zeros{};
  thread_local std::vector<std::byte> discarded(filler_size);
  return sending ? zeros.data() : discarded.data();
}

io_result failure_of(ssize_t count) {
  return count < 0 && (errno == EAGAIN || errno == EINTR) ? io_result::blocked : io_result::lost;
}

} // namespace

frame_part frame_part::of(const transfer_piece& piece, byte_range range) {
  return {piece.buffer().id, piece.buffer().generation, piece.remote_offset, piece.pattern, range};
}

std::string encode_request(frame_kind kind, const std::vector<frame_part>& parts) {
  auto list = encode(parts);
  frame_header header{kind, static_cast<uint32_t>(list.size())};
  for (const auto& one : parts)
    header.bytes += one.range.size();
  return encode(header) + list;
}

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

io_result frame_stream::send(const byte_stream& socket) {
  return move(socket, true);
}

io_result frame_stream::receive(const byte_stream& socket) {
  return move(socket, false);
}

void frame_stream::list_memory(iovec_list& list) const {
  for (auto i = next_part_; i < parts_.size() && !list.full(); ++i)
    for (run_cursor cursor{parts_[i].pattern, parts_[i].range}; !cursor.done() && !list.full();) {
      auto run = cursor.peek();
      list.add(parts_[i].first + run.source, run.length);
      cursor.advance(run.length);
    }
}

io_result frame_stream::move(const byte_stream& socket, bool sending) {
  is_by_reference_ = is_by_reference_ && !socket.tls;
  while (head_done_ < head_.size() || remaining_ > 0 || !pages_.is_empty()) {
    if (!pages_.is_empty()) {
      if (auto count = pages_.pass_to(socket.socket); count <= 0)
        return failure_of(count);
      continue;
    }
    iovec_list list;
    bool has_head = head_done_ < head_.size();
    if (has_head)
      list.add(&head_[head_done_], head_.size() - head_done_);
    if (next_part_ == parts_.size() && remaining_ > 0)
      list.add(filler(sending), std::min(remaining_, filler_size));
    if (!has_head || !is_by_reference_)
      list_memory(list);
    if (!has_head && is_by_reference_) {
      auto taken = pages_.take(list);
      is_by_reference_ = taken > 0;
      consume(taken);
      continue;
    }
    std::span parts{list.data(), list.size()};
    int more = is_by_reference_ && remaining_ > 0 ? MSG_MORE : 0;
    auto count = sending ? socket.send(parts, more) : socket.receive(parts);
    if (count <= 0)
      return failure_of(count);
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
