#pragma once

/// A program that calls `serve_mesh` or `join_mesh`, as `python -m shardwire.rank` does, also forms
/// a mesh when srun, torchrun, mpirun or a Kubernetes indexed Job starts it. It reads its rank from
/// that launcher's variables. The ranks meet once at rank 0, which has no special role afterwards.
///
/// They look for rank 0 at the first of these that applies:
///
/// 1. `SHARDWIRE_RENDEZVOUS`, which is `HOST` or `HOST:PORT`. Set it in a Kubernetes Job.
/// 2. Loopback, if all ranks are on one host.
/// 3. `MASTER_ADDR`, which torchrun sets.
/// 4. The first node of the step under srun, or of the Slurm job under another launcher.
/// 5. The host that runs Open MPI's `mpirun`, which must then run rank 0 too.
///
/// The default port is between 19000 and 28972, and is derived from the job's id.
///
/// `SHARDWIRE_MESH` gives the mesh's shape. The default is one dimension named `ranks`, but a
/// Kubernetes Job must set it, because Kubernetes does not tell a pod how many there are.
/// `SHARDWIRE_MESH_NAME` gives the mesh a name for `shardwire ps`, `top`, `repl` and `stop`. That
/// name stays listed after the job has ended, until `shardwire stop` or the next job of that name.
///
/// All ranks need the same token. Where the hosts share no home folder, create one with
/// `openssl rand -hex 32`, and give it to every rank as `SHARDWIRE_TOKEN`.
///
/// Such a mesh has no keepers. So:
///
/// - a rank that dies shows as `lost`, with no exit status or last lines;
/// - output, pinning to cores and restarts are left to the other launcher, and `respawn` fails;
/// - a single rank that is restarted cannot join again, so restart all of them together;
/// - `stop` sends no signals, and only asks the ranks to exit.

#include "shardwire/runtime/member/placement.hpp"
#include "shardwire/runtime/mesh/mesh_host.hpp"

namespace shardwire {

/// Gives the record once every rank has come. `draft` has the mesh's shape and name.
future<mesh_record> meet(mesh_host& host, const rank_placement& own, mesh_record draft,
                         duration timeout);

} // namespace shardwire
