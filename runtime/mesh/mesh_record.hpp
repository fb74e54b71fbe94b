#pragma once

/// A mesh that was launched with `--name job` can be found from other processes: by
/// `shardwire ps job`, `top job`, `logs job`, `repl job` and `stop job`, and by `attach` in Python
/// or C++. `shardwire ps` lists all names. A name has up to 100 letters, digits and `_-.`, and does
/// not begin with `-` or `.`. A launch fails if a mesh of that name may still be running.
///
/// With `--detach`, the launcher exits and the mesh keeps running: it goes on transferring, and
/// restarting its ranks. Under Slurm, its `srun` stays in the background. A detached mesh ends when
/// it is stopped, or when all of its ranks have exited with status 0.
///
/// A name is a small JSON file of addresses (format version 1) in
/// `~/.local/state/shardwire/meshes`, or in `$XDG_STATE_HOME/shardwire/meshes` if that variable is
/// set. It holds no secret. Any host that shares that folder and the token can reach a mesh that
/// was launched through ssh or Slurm. A mesh that listens only on loopback shows as out of reach on
/// other hosts, and keeps its name.

#include <algorithm>
#include <filesystem>

#include "shardwire/runtime/mesh/json_values.hpp"

namespace shardwire {

/// What it takes to reach a mesh. It holds no secret.
struct mesh_record {
  std::string id; ///< Random.
  std::string name;
  mesh_shape shape;
  /// One for each host, which has as many neighbouring ranks as every other. A mesh that another
  /// launcher started has none, and lists its processes.
  std::vector<peer_id> keepers;
  std::vector<peer_id> processes;
  /// The host name of each of `peers`. Records of the first release have none.
  std::vector<std::string> hosts;

  /// Those whose end is the mesh's end.
  const std::vector<peer_id>& peers() const { return keepers.empty() ? processes : keepers; }
  bool has_rank_per_gpu() const { return std::ranges::count(shape.names, "gpus") > 0; }
  size_t keeper_of(int64_t rank) const { return rank / (shape.ranks() / keepers.size()); }
};

SHARDWIRE_DECLARE_JSON(mesh_record);

/// Letters, digits and "_", and also "-." after the first. `what` is such as "a mesh".
expected<void> check_name(const std::string& name, std::string_view what);

std::string own_host_name();

/// `~/.local/state/shardwire`, or its like under XDG_STATE_HOME.
std::filesystem::path state_folder();

/// This user's named meshes, one file each in the state folder's `meshes`.
namespace mesh_files {

std::vector<std::string> names();
expected<mesh_record> load(const std::string& name);

std::filesystem::path path(const std::string& name);
error taken(const std::string& name);

/// Fails if the name is taken.
expected<void> store(const mesh_record& record);

/// Unless the name is another mesh's by now.
void remove(const mesh_record& record);

} // namespace mesh_files
} // namespace shardwire
