#pragma once

// A rank's side of a mesh.

#include "shardwire/runtime/mesh/actor_types.hpp"

namespace shardwire {

/// Whether Shardwire, srun, torchrun, mpirun or a Kubernetes indexed Job started this process as a
/// rank.
bool was_spawned();

/// `settings::from_environment`, which for a job on several hosts listens where the others can
/// reach it, unless the user has said where to listen.
expected<settings> mesh_settings();

/// The first two are for launchers other than Shardwire's, which know only a number of ranks.
struct join_options {
  /// Such as "dp=2,tp=4". Empty: SHARDWIRE_MESH, or else one dimension named "ranks".
  std::string mesh;
  /// For `attach`, `ps` and the REPL. Empty: SHARDWIRE_MESH_NAME, or else none.
  std::string name;
  duration timeout = std::chrono::minutes{10};
};

struct membership {
  proc_mesh procs;
  int64_t rank = 0;
  /// Done when this process should end: it was told to, or its host's keeper has gone.
  future<void> ended;
};

/// Makes this process the rank that its environment names, until the runtime ends. Peers can then
/// spawn `types` in it, and the built-in types "tensors", "tables" and "store_volume".
future<membership> join_mesh(const runtime_ref& runtime, actor_types types = {},
                             const join_options& options = {});

/// All that a rank's `main` needs: it makes an actor system and a runtime, joins, and waits for the
/// end. It fails if an endpoint is still running five seconds after that.
expected<void> serve_mesh(actor_types types = {}, const join_options& options = {});

} // namespace shardwire
