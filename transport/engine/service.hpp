#pragma once

// Requests that travel over the link and that the owner's loop answers itself, whatever back end
// moves the bytes: fences, notifications, atomics, and the question whether buffers live. Atomics
// come this way even over RDMA, because a NIC's atomics are not atomic against the CPU's or another
// NIC's, and all atomics on a buffer must use one mechanism.

#include "shardwire/net/link/link_table.hpp"
#include "shardwire/transport/backend.hpp"
#include "shardwire/transport/net/control_connection.hpp"

namespace shardwire {

/// The last byte of a request on `topic::engine`. Each is answered with a `service_reply`.
enum class service_request : uint8_t {
  fence, ///< Closes the sessions that may still deliver writes.
  check, ///< Asks whether buffers live.
  notify,
  atomic,
};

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

struct service_call {
  service_request type{};
  std::string payload;
  callback<service_reply> done;
  /// Asked just before the request leaves. False withdraws it.
  std::function<bool()> sending;
};

} // namespace shardwire
