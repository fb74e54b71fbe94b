#pragma once

/// `--on slurm` runs srun with one task on each node, which is that node's keeper.
///
/// Outside a job, it first asks `sinfo` what the partition's nodes have. It then requests the
/// following on each node:
///
/// - For a mesh with a dimension named `gpus`: one GPU for each rank, up to what a node has, and
///   four CPUs for each rank, up to those GPUs' share of the node's CPUs.
/// - For any other mesh, or on nodes with no GPUs: no GPU, and one CPU for each rank, up to what a
///   node has.
/// - With `--launcher-arg=--exclusive`: the same GPUs, and all of the node's CPUs.
///
/// Memory is left at the site's default. If `sinfo` gives no answer within 10 s, each rank gets one
/// CPU, and in a mesh with `gpus` one GPU.
///
/// Your own options replace these requests, for example `--launcher-arg=--gres=gpu:4` or
/// `--launcher-arg=--cpus-per-task=64`. So do Slurm's own variables for them. Give the number of
/// CPUs yourself where a site reserves cores for the system, because `sinfo` counts those too.
///
/// Inside a job, the ranks get all of the job's CPUs. A mesh with `gpus` also gets all of its GPUs,
/// including those that the job holds only because it is exclusive.
///
/// A node prints a warning if it has fewer GPUs than a mesh with `gpus` has ranks on it.
/// `config/jobs/slurm.sbatch` is a complete job script.

#include "shardwire/runtime/launch/launch_plan.hpp"

namespace shardwire {

/// The options for srun that give each node's keeper the resources of its ranks. They leave alone
/// what `given`, the user's own options, or Slurm's variables already ask for. Outside a job this
/// runs `sinfo` to learn what the nodes have, and waits up to ten seconds for it.
std::vector<std::string> slurm_resources(const mesh_record& mesh,
                                         const std::vector<std::string>& given);

} // namespace shardwire
