#pragma once

/// For authors of back ends: framed messages on a connection from `door.dial` or `backend::serve`.

#include "shardwire/net/sockets/framed_connection.hpp"

namespace shardwire {

/// The kind of a message. The numbers are sent between processes. A back end of your own can use
/// `hello`, `call` and `reply`, with payloads of its choice.
enum class control_type : uint32_t {
  /// What a back end needs to set a channel up.
  hello = 1,
  /// Internal. A writer asks for buffers to be held for it.
  grant_request = 2,
  /// Internal.
  grant_reply = 3,
  /// Internal. The owner dropped a buffer that it holds for this writer.
  revoke = 4,
  /// Internal. The writer will never touch that buffer again.
  released = 5,
  /// Internal.
  segment_request = 6,
  /// Internal. Carries the segment's descriptor.
  segment_reply = 7,
  /// Internal.
  segment_gone = 8,
  /// The answer to a `call`.
  reply = 10,
  /// A request in a back end of your own.
  call = 14,
  /// Internal. As `grant_request`, for GPU memory that is read-only.
  hold_request = 18,
  /// Internal.
  export_request = 19,
  /// Internal. May carry an allocation's descriptor.
  export_reply = 20,
  /// Internal. Carries its page's descriptor.
  liveness_page = 25,
  /// Internal. Asks for a queue pair or a libfabric endpoint, or gives it.
  endpoint = 26,
  /// Internal. Carries the socket on which a peer says that it has let go of all GPU memory.
  goodbye_socket = 27,
};

/// A message that has arrived.
struct control_message {
  /// Its kind.
  control_type type{};
  /// Its bytes, which the receiver may move from.
  std::string payload;
  /// A file descriptor that came with it. Only Unix sockets carry these.
  unique_fd file;
};

/// Sends and receives messages whole and in order. Make it with `std::make_shared`, from the event
/// loop and a `connection`. If it is given only the connection's `socket`, it cannot use TLS.
///
/// `send` may be called from any thread, and everything else only on the loop. The inherited
/// `close()` ends the connection and releases the handlers.
class control_connection : public framed_connection {
public:
  /// Handles one message, on the loop. It returns false for a message that it cannot read, which
  /// ends the connection.
  using receiver = std::function<bool(control_message&)>;
  /// Takes the event loop, and a `connection` or a socket that has no TLS.
  using framed_connection::framed_connection;

  /// Begins to receive. Each message goes to `receive`. If the connection breaks, `lost` is called
  /// once with the reason, but never after `close()`. Both handlers are kept until the connection
  /// ends.
  void start(receiver receive, std::function<void(const error&)> lost) {
    framed_connection::start(
        [receive = std::move(receive)](framed_message& one) {
          control_message typed{control_type{one.type}, std::move(one.payload),
                                std::move(one.file)};
          return receive(typed);
        },
        std::move(lost));
  }

  /// Queues a message of that `type`, and does not block. `payload` may have up to 64 MiB. On a
  /// Unix socket, `file` travels with it.
  void send(control_type type, const std::string& payload, unique_fd file = {}) {
    framed_connection::send(static_cast<uint32_t>(type), payload, std::move(file));
  }
};

} // namespace shardwire
