#pragma once

#include <string>
#include <vector>

#include "shardwire/actors/compat.hpp"
#include "shardwire/base/error.hpp"

namespace shardwire {

/// Turns CAF messages into bytes and back, and lets the caller translate the actors in them.
///
/// CAF writes an actor handle as an id and a node, and reads a handle of its own node as a local
/// actor. Two processes can have the same node, so the node must never be what tells them apart.
/// Every actor that travels on a link is local to its sender, if only as a proxy. `save` says where
/// those handles lie in the bytes, and `load` puts local actors of the receiver in their places.
/// Thread-safe.
class message_codec {
public:
  struct handle_site {
    uint64_t offset = 0;
    caf::actor_id id = 0;
    caf::strong_actor_ptr actor; ///< Empty if it has ended.
  };

  struct saved_message {
    std::string bytes;
    std::vector<handle_site> handles;
  };

  explicit message_codec(caf::actor_system& system);

  /// Everything but the element's sender and message id.
  expected<saved_message> save(caf::mailbox_element& element) const;
  expected<caf::mailbox_element_ptr> load(saved_message saved) const;

private:
  expected<std::vector<handle_site>> find_handles(const std::string& bytes) const;

  caf::actor_system& system_;
  std::string own_node_; ///< As CAF writes it.
};

} // namespace shardwire
