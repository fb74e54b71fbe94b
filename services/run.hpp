#pragma once

/// A *run* is one job, from its launch to its end. Weight sync and the store never combine shards
/// of two runs into one version, because a job that is launched again may use the same version
/// numbers for different weights.
///
/// A run has a name, which is the same on all of its ranks, and each rank has a count of its
/// restarts. Both come from the environment variables of the innermost launcher.
///
/// | Started by | The name is made from | Restarts |
/// |---|---|---|
/// | `shardwire launch`, `spawn_procs` | the mesh's random id | `SHARDWIRE_GENERATION` |
/// | `torchrun` on one node | its log folder's random name | `TORCHELASTIC_RESTART_COUNT` |
/// | `torchrun` on several nodes | `--rdzv-id`; see below | `TORCHELASTIC_RESTART_COUNT` |
/// | Open MPI's `mpirun` | `PMIX_NAMESPACE` | none |
/// | `srun` with several tasks | the job and the step | `SLURM_RESTART_COUNT` |
/// | Anything else in a Slurm job | the job, or its job array | `SLURM_RESTART_COUNT` |
/// | A Kubernetes Job | `SHARDWIRE_JOB_UID` | `SHARDWIRE_GENERATION`, if it is set |
///
/// For `torchrun` on several nodes, the name also includes the run of the launcher that started all
/// the nodes, or `MASTER_PORT` if there is no such launcher. The restarts of a launcher around
/// `torchrun` are added to its own. On Kubernetes, set `SHARDWIRE_JOB_UID` to the Job's uid, as
/// `config/jobs/kubernetes.yaml` does.
///
/// If several launches make up one job, such as two meshes that each hold half of a model, give
/// them the same name. The variable `SHARDWIRE_RUN` replaces the name for a whole process. The
/// option `run` replaces it for one publisher, checkpoint or put. For a put, that option also sets
/// the count of restarts to 0, whereas a publisher keeps the launcher's count.
///
/// A run has no name if it was started by hand or by Ray. Neither does one whose `torchrun` was
/// started by hand on several nodes, with the default id and a `MASTER_PORT` below 32768. Shardwire
/// can tell such runs apart only by the failures and restarts that it sees, so give each a new
/// name.

#include <cstdint>
#include <map>
#include <string>

namespace shardwire {

/// Identifies the job that a process belongs to.
struct run_id {
  /// The same on all ranks of one job, and different for any other job. It is empty if no launcher
  /// provides one.
  std::string name;
  /// How often the launcher has restarted this process within that job.
  int64_t restarts = 0;

  bool operator==(const run_id&) const = default;

  /// Internal.
  static void fields(auto& self, auto& visit) { visit(self.name, self.restarts); }
};

/// The run of this process, from its environment variables. If `name` is not empty, it gives that
/// name with 0 restarts instead. Any thread may call it, as long as none is changing the
/// environment.
run_id current_run(const std::string& name = {});

/// The run as error messages show it, such as `run 'slurm 17.0' (restart 2)`.
std::string to_string(const run_id& run);

namespace detail {

/// The variables that make a mesh the run of the ranks that this process starts.
std::map<std::string, std::string> run_variables_of_mesh(const std::string& mesh_id);

} // namespace detail
} // namespace shardwire
