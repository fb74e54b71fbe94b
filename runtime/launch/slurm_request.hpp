#pragma once

// What srun is asked for, so that a mesh's ranks get GPUs and cores.

#include "shardwire/runtime/launch/launch_plan.hpp"

namespace shardwire {

/// The options for srun that give each node's keeper the resources of its ranks. They leave alone
/// what `given`, the user's own options, or Slurm's variables already ask for. Outside a job this
/// runs `sinfo` to learn what the nodes have, and waits up to ten seconds for it.
std::vector<std::string> slurm_resources(const mesh_record& mesh,
                                         const std::vector<std::string>& given);

} // namespace shardwire
