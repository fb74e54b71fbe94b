#pragma once

/// Shardwire's launcher sets these environment variables for each rank.
///
/// | Variable | Holds |
/// |---|---|
/// | `SHARDWIRE_RANK` | Its rank, such as `5`. |
/// | `SHARDWIRE_MESH` | The mesh's shape, such as `dp=2,tp=4`. |
/// | `SHARDWIRE_COORDINATES` | Its place in that shape, such as `dp=1,tp=1`. |
/// | `SHARDWIRE_GENERATION` | How many times it has been restarted or respawned. |
/// | `SHARDWIRE_DEVICE` | The number of its NVIDIA GPU, or nothing if it has none. |
/// | `SHARDWIRE_MESH_ID`, `SHARDWIRE_OUTER_LAUNCHERS` | What identifies the mesh as one run. |
/// | `SHARDWIRE_KEEPER` | The address of its host's keeper. |
/// | `SHARDWIRE_TOKEN` | The launcher's token. |
/// | `RANK`, `WORLD_SIZE`, `LOCAL_RANK`, `LOCAL_WORLD_SIZE` | The same as under torchrun. |
/// | `MASTER_ADDR`, `MASTER_PORT` | The first host, and a port that was free there. |
///
/// `--no-torch-env` leaves out the last two rows.
///
/// The ranks of a host take its visible GPUs in turn, in PCI order. The other GPUs stay visible, so
/// that peer access works. Unless they are set already, a rank also gets `PYTHONUNBUFFERED=1` and,
/// if it has a GPU, `CUDA_DEVICE_ORDER=PCI_BUS_ID`.
///
/// The launcher's settings reach the ranks as `SHARDWIRE_` variables too, except for `nics_near`.
/// Through ssh and Slurm, `listen` and `advertise` are left out as well, and so are settings that
/// have their default values. Use `--env` to set any of those for the ranks.
///
/// The token reaches each host on the keeper's standard input, and never in a command line, where
/// other users could read it.

#include "shardwire/runtime/keeper/protocol.hpp"
#include "shardwire/runtime/process_group.hpp"

namespace shardwire {

/// How to start each rank of this host, by rank.
std::map<int64_t, process_spec> rank_specs(const keeper_job& job, const keeper_orders& orders,
                                           const std::function<void(const std::string&)>& warn);

} // namespace shardwire
