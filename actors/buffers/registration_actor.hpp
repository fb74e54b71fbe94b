#pragma once

#include "shardwire/actors/messages.hpp"
#include "shardwire/transport/engine/engine.hpp"

namespace shardwire {

/// Decides what an engine registers and evicts, and so keeps its map from segments to
/// registrations. Registering blocks, so it has a thread of its own. Its messages stay within the
/// process: a request to pin some tensors, and other work on the map.
///
/// A warm transfer sends it nothing, since any thread can look a tensor up in the map. A thread
/// that finds pages replaced also removes their entry itself, because no other may use it even for
/// the time that a message takes.
using registration_actor = caf::typed_actor<compat::signature<void, registration_request_ptr>,
                                            compat::signature<void, actor_task_ptr>>;

/// Stop it before the engine ends.
expected<registration_actor> spawn_registration_actor(caf::actor_system& system, engine& transfers);

/// All of the tensors or none, in one message.
future<std::vector<buffer>> expose_all(const registration_actor& registration,
                                       std::vector<std::pair<view, buffer_options>> tensors);

} // namespace shardwire
