#pragma once

#include <functional>

#include "shardwire/actors/compat.hpp"

namespace shardwire {

/// A base of actors whose protocols have deadlines of their own, as Shardwire's services do. Their
/// requests outlast a peer that is frozen, and their messages take a lane of their own on the link.
struct has_own_deadlines {
  virtual ~has_own_deadlines() = default;
};

/// An actor with no mailbox: `receive` runs on each sender's thread, and must not block.
caf::strong_actor_ptr make_inline_actor(caf::actor_system& system,
                                        std::function<void(caf::mailbox_element_ptr)> receive,
                                        bool keeps_deadlines = false);

/// Tells its monitors that it has ended. It still receives.
void end_inline_actor(const caf::strong_actor_ptr& actor, caf::error reason);

/// Has the observer get a `caf::down_msg` when the watched actor ends, or no longer.
void add_monitor(const caf::actor& watched, const caf::strong_actor_ptr& observer);
void remove_monitor(const caf::actor& watched, const caf::strong_actor_ptr& observer);

void send_response(const caf::strong_actor_ptr& requester, caf::message_id request,
                   caf::message content);

} // namespace shardwire
