#pragma once

/// For authors of back ends: a description of part of a transfer that can be sent to the buffer's
/// owner, and checked there.

// The rest of this header is the TCP back end's wire format. A request is a header, a list of parts
// and, for a write, their bytes. The owner answers requests in order: a write with a status, and a
// read with a status, the bytes and a second status, which says whether the buffers still lived
// after the last byte had left.

#include <string>
#include <vector>

#include "shardwire/base/encoding/wire.hpp"
#include "shardwire/net/sockets/byte_stream.hpp"
#include "shardwire/transport/engine/transfer.hpp"
#include "shardwire/transport/tcp/page_pipe.hpp"

namespace shardwire {

/// Internal.
inline constexpr std::string_view tcp_name = "tcp";

/// Internal.
inline constexpr int64_t max_frame_bytes = 4 << 20;
inline constexpr size_t max_frame_parts = 1024;
inline constexpr uint32_t max_part_list_size = 1 << 20;

/// Internal.
inline constexpr int64_t max_small_read_bytes = 64 << 10;

/// Internal.
enum class frame_kind : uint8_t {
  read,
  write,
  /// The owner may send pages and not copies, so its second status proves nothing. The reader asks
  /// again, for no bytes, once it has them all.
  read_by_reference,
  small_read, ///< The reader polls for the answer, and its next request may follow at once.
};

/// Internal.
struct frame_header {
  static constexpr size_t size = 9;

  frame_kind kind = frame_kind::read;
  uint32_t part_list_size = 0;
  uint32_t bytes = 0;

  direction way() const { return kind == frame_kind::write ? direction::write : direction::read; }

  static void fields(auto& self, auto& visit) { visit(self.kind, self.part_list_size, self.bytes); }
};

/// A range of the bytes of one strided piece of a buffer. It is a plain value, which `encode` and
/// `decode` of `shardwire/base/encoding/wire.hpp` turn into bytes and back.
struct frame_part {
  /// The buffer's id, for `buffer_table::lend`.
  uint32_t buffer = 0;
  /// The buffer's generation, for `buffer_table::lend`.
  uint64_t generation = 0;
  /// Where the piece's first element lies in the buffer, in bytes.
  int64_t offset = 0;
  /// The piece's strides. Only the source side, which is the buffer's, is sent.
  copy_pattern pattern;
  /// Which of the piece's bytes are meant, counted in the order of the pattern.
  byte_range range;

  /// Describes that `range` of the bytes of `piece`.
  static frame_part of(const transfer_piece& piece, byte_range range);

  /// Whether the pattern is well formed and stays within a buffer of `buffer_size` bytes. The owner
  /// must check this before it touches memory.
  bool fits(int64_t buffer_size) const;

  /// Internal.
  static void fields(auto& self, auto& visit) {
    visit(self.buffer, self.generation, self.offset, self.pattern.run, self.pattern.loops,
          self.range.begin, self.range.end);
  }
};

/// Internal.
template <>
struct wire_fields<copy_loop> {
  static void apply(auto& self, auto& visit) { visit(self.count, self.source_stride); }
};

/// Internal. The header and the parts.
std::string encode_request(frame_kind kind, const std::vector<frame_part>& parts);

/// Internal.
struct frame_status {
  static constexpr size_t size = 5;

  errc refusal{};
  uint32_t part = 0;

  bool ok() const { return refusal == errc{}; }
  static void fields(auto& self, auto& visit) { visit(self.refusal, self.part); }
};

/// Internal.
enum class io_result : uint8_t { done, blocked, lost };

/// Internal. Bytes on their way between a socket and strided memory, with no copy in between.
class frame_stream {
public:
  /// Starts over with a few bytes of its own: to send first, or to be filled first.
  void reset(std::string head = {});

  /// The source side of the pattern, from `first`.
  void add(std::byte* first, const copy_pattern& pattern, byte_range range);

  /// Bytes that belong nowhere.
  void add_filler(int64_t bytes) { remaining_ += bytes; }

  /// Has `send` pass on the pages of what has been added, where the system allows that and
  /// there is no TLS.
  void send_by_reference() { is_by_reference_ = true; }

  /// Never touches the memory again: what is left is discarded, or sent as zeros.
  void detach();

  io_result send(const byte_stream& socket);
  io_result receive(const byte_stream& socket);

  int64_t remaining() const { return remaining_; }
  const std::string& head() const { return head_; }

private:
  struct part {
    std::byte* first;
    copy_pattern pattern;
    byte_range range;
  };

  io_result move(const byte_stream& socket, bool sending);
  void list_memory(iovec_list& list) const;
  void consume(int64_t bytes);

  std::string head_;
  size_t head_done_ = 0;
  std::vector<part> parts_;
  size_t next_part_ = 0;
  int64_t remaining_ = 0;
  bool is_by_reference_ = false;
  page_pipe pages_;
};

} // namespace shardwire
