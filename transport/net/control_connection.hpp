#pragma once

// The messages that a back end sends on a connection of its own.

#include "shardwire/net/sockets/framed_connection.hpp"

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
  reply = 10, ///< This and the next are for back ends from outside.
  call = 14,
  hold_request = 18, ///< As `grant_request`, for GPU memory that is read-only.
  export_request = 19,
  export_reply = 20,  ///< May carry an allocation's descriptor.
  liveness_page = 25, ///< Carries its page's descriptor.
  endpoint = 26,      ///< Asks for a queue pair or a libfabric endpoint, or gives it.
};

struct control_message {
  control_type type{};
  std::string payload;
  unique_fd file; ///< On Unix sockets only.
};

/// A `framed_connection` whose messages have those types. It lives on the loop.
class control_connection : public framed_connection {
public:
  using receiver = std::function<bool(control_message&)>;
  using framed_connection::framed_connection;

  void start(receiver receive, std::function<void(const error&)> lost) {
    framed_connection::start(
        [receive = std::move(receive)](framed_message& one) {
          control_message typed{control_type{one.type}, std::move(one.payload),
                                std::move(one.file)};
          return receive(typed);
        },
        std::move(lost));
  }

  void send(control_type type, const std::string& payload, unique_fd file = {}) {
    framed_connection::send(static_cast<uint32_t>(type), payload, std::move(file));
  }
};

} // namespace shardwire
