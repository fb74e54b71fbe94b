#pragma once

#include "shardwire/actors/messages.hpp"

namespace shardwire {

/// Holds named tensors and advertises their handles. When it ends, it drops them.
///
///   (put_atom, held_tensors)  -> ok_atom        within the process; replaces equal names
///   (get_atom)                -> advertisement
///   (get_atom, name)          -> handle
///   (delete_atom, name)       -> ok_atom        once the handle is stale
caf::actor spawn_buffer_actor(caf::actor_system& system, const caf::actor& registration);

} // namespace shardwire
