#pragma once

#include "shardwire/actors/compat.hpp"
#include "shardwire/base/error.hpp"

namespace shardwire {

/// Fails unless the system would give this process so many more threads now. CAF does not survive
/// a refusal, since it has counted the thread by then and waits for it at its end.
expected<void> check_threads(int count);

/// Spawns an actor that has a thread to itself, and that the actor system does not wait for.
template <class Actor, class... Ts>
expected<caf::actor> spawn_detached(caf::actor_system& system, Ts&&... arguments) {
  return check_threads(1).map([&] {
    return caf::actor_cast<caf::actor>(
        system.spawn<Actor, caf::detached + caf::hidden>(std::forward<Ts>(arguments)...));
  });
}

} // namespace shardwire
