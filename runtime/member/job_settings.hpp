#pragma once

/// Each process chooses the RDMA NICs that are nearest to its own GPU. It does so under any
/// launcher, and whether or not it joins a mesh. It works out which GPU is its own as follows:
///
/// - A rank that Shardwire launched uses the GPU in `SHARDWIRE_DEVICE`.
/// - A process that sees only one GPU, through `CUDA_VISIBLE_DEVICES` or its container, uses that
///   one.
/// - A rank of torchrun, srun or mpirun that shares its host with other ranks uses the GPU of its
///   local rank, counting the visible ones in PCI order.
/// - A host's only rank, if it sees several GPUs, may use all of them. So it chooses the NICs near
///   its cores, unless Shardwire launched it in a mesh with a dimension named `gpus`.
///
/// The setting `nics_near` replaces this choice. Set it if your program assigns GPUs in another
/// way, or if a host has GPUs of several models and `CUDA_DEVICE_ORDER` is not `PCI_BUS_ID`.

// This file has the settings that follow from a process's place in a job. Under a keeper,
// keeper/rank_specs.cpp chooses `nics_near` instead.

#include "shardwire/base/settings.hpp"

namespace shardwire {

/// `settings::from_environment`. If a launcher says that the job has several hosts, and the user
/// has not said where to listen, it listens where those hosts can reach it.
expected<settings> job_settings();

/// Whether SHARDWIRE_LISTEN or the settings file says where to listen, even if that is the default.
bool is_listen_chosen();

/// The PCI address of the GPU that this process will use, or nothing if that cannot be told.
std::string own_gpu_address();

} // namespace shardwire
