#pragma once

// Requests that the owner's loop answers itself, whatever back end moves the bytes.

#include <deque>

#include "shardwire/transport/backend.hpp"
#include "shardwire/transport/net/control_connection.hpp"

namespace shardwire {

inline constexpr std::string_view service_purpose = "service";

struct buffer_name {
  uint32_t id = 0;
  uint64_t generation = 0;

  static void fields(auto& self, auto& visit) { visit(self.id, self.generation); }
};

/// The answer to a fence, a check, a notification or an atomic.
struct service_reply {
  errc refusal{};
  uint64_t value = 0; ///< The index of the buffer that was refused, or an atomic's old value.

  static void fields(auto& self, auto& visit) { visit(self.refusal, self.value); }
};

struct atomic_request {
  buffer_name buffer;
  int64_t offset = 0;
  bool swap = false; ///< Compare and swap, or else fetch and add.
  uint64_t compare = 0;
  uint64_t operand = 0;

  static void fields(auto& self, auto& visit) {
    visit(self.buffer, self.offset, self.swap, self.compare, self.operand);
  }
};

/// The asking side, to one peer. It dials on its first call, and answers come in order.
class service_client : public std::enable_shared_from_this<service_client> {
public:
  struct call {
    control_type type{};
    std::string payload;
    callback<service_reply> done;
    /// Asked just before the request leaves. False withdraws it.
    std::function<bool()> sending;
  };

  service_client(const backend_context& context, peer_id peer, task on_closed)
      : context_(context), peer_(std::move(peer)), on_closed_(std::move(on_closed)) {}

  void request(call one);
  void close(const error& reason);

private:
  void connected(expected<connection> dialled);

  backend_context context_;
  peer_id peer_;
  task on_closed_;
  std::shared_ptr<control_connection> control_;
  std::vector<call> unsent_;
  std::deque<callback<service_reply>> waiting_;
};

} // namespace shardwire
