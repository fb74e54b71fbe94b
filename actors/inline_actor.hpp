#pragma once

#include <functional>

#include "shardwire/actors/compat.hpp"

namespace shardwire {

/// An actor with no mailbox: `receive` runs on each sender's thread, and must not block.
caf::strong_actor_ptr make_inline_actor(caf::actor_system& system,
                                        std::function<void(caf::mailbox_element_ptr)> receive);

/// Tells its monitors that it has ended. It still receives.
void end_inline_actor(const caf::strong_actor_ptr& actor, caf::error reason);

void send_response(const caf::strong_actor_ptr& requester, caf::message_id request,
                   caf::message content);

} // namespace shardwire
