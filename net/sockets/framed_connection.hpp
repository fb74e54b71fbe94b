#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "shardwire/net/sockets/byte_stream.hpp"
#include "shardwire/net/sockets/connection.hpp"
#include "shardwire/net/sockets/message_ring.hpp"

namespace shardwire {

struct framed_message {
  uint32_t type{};
  std::string payload;
  unique_fd file; ///< On Unix sockets only.
};

/// Small framed messages on a connection whose token has been proved. Lives on the loop.
class framed_connection : public polled_source,
                          public std::enable_shared_from_this<framed_connection> {
public:
  /// Returns false for a message that it cannot read, which ends the connection.
  using receiver = std::function<bool(framed_message&)>;

  static constexpr size_t max_payload_size = 64 << 20;

  framed_connection(event_loop& loop, connection proved);
  /// For a socket that has no TLS.
  framed_connection(event_loop& loop, unique_fd socket)
      : framed_connection(loop, connection{std::move(socket)}) {}

  /// Holds both handlers until the connection ends. `lost` is not called after `close`.
  void start(receiver receive, std::function<void(const error&)> lost);

  /// Lets short messages take a `message_ring` once there have been many, if the other side allows
  /// it too. It does nothing unless the socket stays within this host and has no TLS.
  void allow_rings();

  /// These two alone are for any thread.
  void send(uint32_t type, const std::string& payload, unique_fd file = {});
  /// Several messages of one type, in one write.
  void send_all(uint32_t type, const std::vector<std::string>& payloads);

  void close();

  /// Whether the peer's host has acknowledged every byte that was sent.
  bool is_flushed() const;

private:
  struct outgoing {
    std::string bytes;
    unique_fd file;
    size_t sent = 0;
  };

  bool run_ready() override;
  void set_polled(bool is_polled) override;
  void attend_to_ring();
  bool hear_about_rings(const framed_message& message);
  void hand_on(framed_message& message);

  /// The mutex must be held for these two.
  bool write_to_ring(uint32_t type, const std::string& payload);
  void enqueue(outgoing next);

  void read_some();
  void deliver();
  void write_some();
  void write_later();
  void lose(const error& reason);

  event_loop& loop_;
  std::mutex sending_; ///< For all that is sent, and for closing the socket.
  watched_stream socket_;
  bool can_carry_files_ = true;
  receiver receive_;
  std::function<void(const error&)> lost_;
  std::string inbox_;
  size_t awaited_ = 0;
  unique_fd received_file_;
  std::deque<outgoing> outbox_;
  std::atomic<size_t> unsent_bytes_ = 0;

  bool allows_rings_ = false; ///< Cleared if the other side cannot open one.
  uint64_t sent_on_socket_ = 0;
  uint64_t received_on_socket_ = 0;
  std::unique_ptr<message_ring> ring_in_;
  std::unique_ptr<message_ring> ring_out_;
  bool is_polled_ = false;
};

error connection_lost();

} // namespace shardwire
