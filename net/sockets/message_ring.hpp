#pragma once

#include <memory>
#include <optional>
#include <string>

#include "shardwire/base/system/unique_fd.hpp"

namespace shardwire {

/// Carries short messages in one direction between two processes of one host, through shared memory
/// and with no system call. A busy link gets one for each direction.
///
/// A message of up to 1,000 bytes takes the ring while the reader's loop is awake. The socket
/// carries whatever is longer, finds the ring full, or has to wake the reader, and it also shows
/// when the peer has died. Each message says how many had been sent on the socket before it, which
/// keeps the two in order. The reader makes the ring. One thread at a time may use each end.
///
/// A link has no ring if it has TLS, if the setting `transport` leaves out shm, or if the two
/// processes belong to different users or cannot see each other in /proc.
class message_ring {
public:
  /// Where a writer finds it.
  struct address {
    int32_t process = 0;
    int32_t descriptor = -1;
    uint64_t name = 0;

    static void fields(auto& self, auto& visit) { visit(self.process, self.descriptor, self.name); }
  };

  struct message {
    uint32_t type{};
    std::string payload;
  };

  /// Both give null if it cannot be done, as between two containers. The socket then does it all.
  static std::unique_ptr<message_ring> create();
  static std::unique_ptr<message_ring> open(const address& where);

  message_ring(const message_ring&) = delete;
  message_ring& operator=(const message_ring&) = delete;
  ~message_ring();

  // These are for the reader.

  /// It holds until `withdraw_address`, which frees a descriptor.
  address where() const;
  void withdraw_address() { file_.reset(); }

  /// After `false`, read once more: a writer that has missed the change will not wake the reader.
  void set_polled(bool is_polled);

  /// The next message, unless one that comes before it has yet to arrive on the socket.
  std::optional<message> read(uint64_t received_on_socket);

  // These are for the writer.

  /// False if the message has to take the socket.
  bool write(uint64_t sent_on_socket, uint32_t type, std::string_view payload);

  /// If this is false after a write, the reader may be asleep, and only the socket can wake it.
  bool is_polled() const;

private:
  struct memory;

  explicit message_ring(memory* mapped);
  static std::unique_ptr<message_ring> map(int file);

  memory* shared_;
  unique_fd file_;
  uint64_t name_ = 0;
  int fork_depth_;
  uint64_t count_ = 0;      ///< The messages that this end has written or read.
  uint64_t known_read_ = 0; ///< What the writer last saw of the reader's count.
};

} // namespace shardwire
