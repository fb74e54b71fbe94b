#pragma once

#include "shardwire/actors/buffers/registration_actor.hpp"

namespace shardwire {

/// Holds named tensors and advertises their handles. When it ends, it drops them.
using buffer_actor = caf::typed_actor<
    // Within the process. It replaces equal names, wholly or not at all.
    compat::signature<caf::ok_atom, caf::put_atom, held_tensors>,
    compat::signature<advertisement, caf::get_atom>,
    compat::signature<handle, caf::get_atom, std::string>,
    // The answer comes once the handle is stale.
    compat::signature<caf::ok_atom, caf::delete_atom, std::string>>;

buffer_actor spawn_buffer_actor(caf::actor_system& system, const registration_actor& registration);

} // namespace shardwire
