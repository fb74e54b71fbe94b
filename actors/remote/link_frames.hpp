#pragma once

// What runtimes tell each other about their actors. An id is that of the actor's own runtime.

#include <optional>
#include <variant>

#include "shardwire/base/encoding/wire_variant.hpp"
#include "shardwire/net/peer.hpp"

namespace shardwire::link_frames {

/// An actor anywhere. The owner's endpoints are left out if it is the frame's sender.
struct actor_ref {
  peer_id owner;
  uint64_t id = 0;

  static void fields(auto& self, auto& visit) { visit(self.owner, self.id); }
};

/// A CAF message, and by their offsets the actors that its handles stand for.
struct content {
  std::string bytes;
  std::map<uint64_t, actor_ref> handles;

  static void fields(auto& self, auto& visit) { visit(self.bytes, self.handles); }
};

struct message {
  uint64_t sender = 0; ///< 0 for none.
  uint64_t receiver = 0;
  uint64_t message_id = 0;
  content body;

  static void fields(auto& self, auto& visit) {
    visit(self.sender, self.receiver, self.message_id, self.body);
  }
};

/// An actor has ended. It goes to every peer that it has sent to, or that has asked by `monitor`.
struct down {
  uint64_t actor = 0;
  std::optional<content> reason; ///< Empty for a normal end.

  static void fields(auto& self, auto& visit) { visit(self.actor, self.reason); }
};

/// Asks for a `down` about an actor that the sender has found, or was given a handle of.
struct monitor {
  uint64_t actor = 0;

  static void fields(auto& self, auto& visit) { visit(self.actor); }
};

/// The sender's actor has called `link_to` or `unlink_from`.
struct linkage {
  uint64_t sender = 0;
  uint64_t receiver = 0;
  bool is_linked = false;

  static void fields(auto& self, auto& visit) { visit(self.sender, self.receiver, self.is_linked); }
};

using frame = std::variant<message, down, monitor, linkage>;

} // namespace shardwire::link_frames
