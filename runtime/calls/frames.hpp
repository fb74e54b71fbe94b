#pragma once

// Calls on the wire. A caller numbers its calls on its link to each callee from 1. A call may
// arrive by way of other callees, but its answer always takes that link.

#include "shardwire/base/encoding/wire.hpp"
#include "shardwire/net/peer.hpp"
#include "shardwire/transport/net/control_connection.hpp"

namespace shardwire::calls {

/// The last byte of a message on `topic::calls`.
enum class frame_kind : uint8_t {
  call,    ///< A `call_frame`, and then the encoded `call_request`.
  receipt, ///< How many calls have arrived.
};

/// One call's place on its caller's link to one callee.
struct call_id {
  uint64_t caller = 0; ///< Its incarnation.
  uint64_t link = 0;   ///< The id of that link; 0 for the one that the frame is on.
  uint64_t number = 0;
  uint64_t request = 0; ///< What the link knows the answer by.

  static void fields(auto& self, auto& visit) {
    visit(self.caller, self.link, self.number, self.request);
  }
};

/// A callee of a call that goes through a tree.
struct stop {
  peer_id peer;
  call_id id;

  static void fields(auto& self, auto& visit) { visit(self.peer, self.id); }
};

struct call_frame {
  call_id id;
  std::vector<stop> onward;

  static void fields(auto& self, auto& visit) { visit(self.id, self.onward); }
};

struct call_request {
  std::string actor;
  std::string endpoint;
  std::string arguments;

  static void fields(auto& self, auto& visit) { visit(self.actor, self.endpoint, self.arguments); }
};

struct encoded_call {
  std::string bytes;          ///< Of a `call_request`.
  int64_t attached_bytes = 0; ///< Of the tensors that the caller keeps until it has the answer.
};

struct answer {
  std::optional<error> failure;
  std::string result;
  int64_t backlog = 0; ///< Calls that the actor has yet to answer, from anyone.

  static void fields(auto& self, auto& visit) { visit(self.failure, self.result, self.backlog); }
};

} // namespace shardwire::calls
