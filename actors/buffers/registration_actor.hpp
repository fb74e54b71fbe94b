#pragma once

#include "shardwire/actors/messages.hpp"
#include "shardwire/transport/engine/engine.hpp"

namespace shardwire {

/// Makes every registration in an engine's segment-to-registration map. Registering blocks, so the
/// actor has a thread of its own. The engine reads the map directly, and warm transfers send no
/// message. Stop it before the engine ends.
caf::actor spawn_registration_actor(caf::actor_system& system, engine& transfers);

/// All of the tensors or none, in one message.
future<std::vector<buffer>> expose_all(const caf::actor& registration,
                                       std::vector<std::pair<view, buffer_options>> tensors);

} // namespace shardwire
