#pragma once

#include "shardwire/actors/buffers/registration_actor.hpp"

namespace shardwire {

/// The typed handle of an actor that holds any number of named tensors or shards, and gives out
/// their handles. Make one with `runtime_ref::spawn_buffer_actor`. It runs on CAF's scheduler. When
/// it ends, all of its handles become stale. It takes these requests:
///
/// - `caf::put_atom, held_tensors` exposes the tensors, in place of any with the same names, and
///   answers with `caf::ok_atom`. It takes all of them or none. It fails as `runtime_ref::expose`
///   does, and with `errc::invalid_argument` if a name is repeated. Only the actor's own process
///   can send it.
/// - `caf::get_atom` answers with an `advertisement` of everything that it holds.
/// - `caf::get_atom, name` answers with that tensor's `handle`.
/// - `caf::delete_atom, name` drops that tensor, and answers with `caf::ok_atom` once its handle is
///   stale.
///
/// A name that it does not hold is an `errc::not_found`. Use `from_caf` to convert its errors.
using buffer_actor =
    caf::typed_actor<compat::signature<caf::ok_atom, caf::put_atom, held_tensors>,
                     compat::signature<advertisement, caf::get_atom>,
                     compat::signature<handle, caf::get_atom, std::string>,
                     compat::signature<caf::ok_atom, caf::delete_atom, std::string>>;

/// Internal. Implements `runtime_ref::spawn_buffer_actor`.
buffer_actor spawn_buffer_actor(caf::actor_system& system, const registration_actor& registration);

} // namespace shardwire
