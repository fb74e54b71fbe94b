#pragma once

/// Creates and finds a store whose volumes are actors in the ranks of a mesh. Pass the resulting
/// handle to `runtime_ref::open_store`. Any thread may call these functions, and they do not block.

#include "shardwire/runtime/mesh/mesh.hpp"

namespace shardwire {

/// Creates one volume of `capacity` bytes in each rank of `procs`. The volumes are an actor mesh
/// called `name`, and stopping those actors ends the store. Fails with `errc::invalid_argument` if
/// `capacity` is below 1, and otherwise as `proc_mesh::spawn` does.
future<store_handle> spawn_store(const proc_mesh& procs, const std::string& name, int64_t capacity);

/// Gives the handle of the store called `name`, with its volumes as they are now. A rank that was
/// respawned has a new, empty volume. A rank that is dead keeps its place in the handle, as a
/// volume that cannot be reached. Fails with `errc::not_found` if no rank has actors of that name.
future<store_handle> find_store(const proc_mesh& procs, const std::string& name);

} // namespace shardwire
