#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>
#include <string>

#include "shardwire/transport/net/event_loop.hpp"

namespace shardwire {

/// The numbers are on the wire.
enum class control_type : uint32_t {
  hello = 1,         ///< What a back end needs to set a channel up.
  grant_request = 2, ///< A writer asks for buffers to be held for it.
  grant_reply = 3,
  revoke = 4,   ///< The owner dropped a buffer that it holds for this writer.
  released = 5, ///< The writer will never touch that buffer again.
  segment_request = 6,
  segment_reply = 7, ///< Carries the segment's descriptor.
  segment_gone = 8,
  fence = 9, ///< Asks the owner to close connections that may still deliver writes.
  reply = 10,
  check = 11, ///< Asks whether buffers live.
  notify = 12,
  atomic = 13,
  call = 14,
  answer = 15,
  ping = 16,
  receipt = 17,      ///< How many calls have arrived.
  hold_request = 18, ///< As `grant_request`, for GPU memory that is read-only.
  export_request = 19,
  export_reply = 20, ///< May carry an allocation's descriptor.
  loan_request = 21,
  loan_reply = 22,
  loan_commit = 23,
  loan_end = 24,
  life_sign = 25,  ///< Carries its page's descriptor.
  spare_pair = 26, ///< Asks for a queue pair for small reads, or gives it.
  frame_part = 27, ///< More of a link's frame follows.
  frame_end = 28,
  goodbye = 29, ///< The sender's runtime is ending.
};

struct control_message {
  control_type type{};
  std::string payload;
  unique_fd file; ///< On Unix sockets only.
};

/// Small framed messages on a connection whose token has been proved. Lives on the loop.
class control_connection : public std::enable_shared_from_this<control_connection> {
public:
  /// Returns false for a message that it cannot read, which ends the connection.
  using receiver = std::function<bool(control_message&)>;

  static constexpr size_t max_payload_size = 64 << 20;

  control_connection(event_loop& loop, unique_fd socket);

  /// Holds both handlers until the connection ends. `lost` is not called after `close`.
  void start(receiver receive, std::function<void(const error&)> lost);

  /// This alone is for any thread.
  void send(control_type type, const std::string& payload, unique_fd file = {});
  void close();

  size_t unsent_bytes() const { return unsent_bytes_; }

  /// Whether the peer's host has acknowledged every byte that was sent.
  bool is_flushed() const;

private:
  struct outgoing {
    std::string bytes;
    unique_fd file;
    size_t sent = 0;
  };

  void read_some();
  void deliver();
  void write_some();
  void write_later();
  void lose(const error& reason);

  event_loop& loop_;
  std::mutex sending_; ///< For the outbox, and for closing the socket.
  watched_fd socket_;
  bool can_carry_files_ = true;
  receiver receive_;
  std::function<void(const error&)> lost_;
  std::string inbox_;
  size_t awaited_ = 0;
  unique_fd received_file_;
  std::deque<outgoing> outbox_;
  std::atomic<size_t> unsent_bytes_ = 0;
};

error connection_lost();

} // namespace shardwire
