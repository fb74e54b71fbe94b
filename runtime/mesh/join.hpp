#pragma once

/// Makes a process a rank of a mesh, so that other processes can spawn actors in it and call them.
///
/// A rank's `main` usually registers its classes in an `actor_types` and calls `serve_mesh`. A rank
/// that has a CAF actor system of its own creates its runtime with `mesh_settings()` and calls
/// `join_mesh`. That gives it the mesh, so a rank can also spawn and call actors itself.
///
/// Both work under Shardwire's own launcher, srun, torchrun, mpirun and Kubernetes, as the page
/// "Launchers" describes. Any thread may call these functions.

#include "shardwire/runtime/mesh/actor_types.hpp"

namespace shardwire {

/// Whether Shardwire, srun, torchrun, mpirun or a Kubernetes indexed Job started this process as a
/// rank, according to its environment. It is also true if those variables are malformed, so that
/// joining reports the error.
bool was_spawned();

/// The settings for a rank's runtime. They are those of `settings::from_environment`, except that
/// in a job on several hosts, `listen` defaults to addresses that the other hosts can reach. It may
/// block while host names are looked up. Fails with `errc::invalid_argument` if a setting or a
/// launcher's variable is invalid.
expected<settings> mesh_settings();

/// Options for joining under srun, torchrun, mpirun or Kubernetes, which know only a number of
/// ranks. Under Shardwire's own launcher they are ignored.
struct join_options {
  /// The shape, such as "dp=2,tp=4", which must have as many ranks as the job. If empty, it is
  /// `SHARDWIRE_MESH`, or else one dimension named "ranks".
  std::string mesh;
  /// A name by which `attach`, `shardwire ps` and the REPL find the mesh. If empty, it is
  /// `SHARDWIRE_MESH_NAME`, or else the mesh has no name.
  std::string name;
  /// How long to wait for all ranks to meet at rank 0.
  duration timeout = std::chrono::minutes{10};
};

/// What a process gets when it has joined a mesh.
struct membership {
  /// The whole mesh.
  proc_mesh procs;
  /// This process's rank in it.
  int64_t rank = 0;
  /// Done when this process should exit: it was asked to, its host's keeper has gone, or its
  /// runtime is ending. Under Shardwire's own launcher, `proc_mesh::stop` sends SIGTERM instead of
  /// asking.
  future<void> ended;
};

/// Makes this process the rank that its environment names, until the runtime ends. Other processes
/// can then spawn `types` in it, and the built-in types "tensors", "tables" and "store_volume".
/// Call it once for a runtime. Under Shardwire's own launcher it also makes `stdout` line-buffered,
/// so that the last lines before a crash are not lost.
///
/// Fails with:
///
/// - `errc::invalid_argument` if no launcher started this process, it has joined already, the shape
///   does not match the job, the name is in use, or the job spans hosts and the runtime listens
///   only on loopback;
/// - `errc::auth` if rank 0 has a different token;
/// - `errc::deadline` if the ranks have not all met within `options.timeout`.
future<membership> join_mesh(const runtime_ref& runtime, actor_types types = {},
                             const join_options& options = {});

/// All that a rank's `main` needs. It creates an actor system and a runtime, joins the mesh with
/// `types`, and blocks until `membership::ended` is done.
///
/// Fails as `mesh_settings` and `join_mesh` do. It fails with `errc::deadline` if an endpoint is
/// still running 5 s after the end, and the program should then exit at once.
expected<void> serve_mesh(actor_types types = {}, const join_options& options = {});

} // namespace shardwire
