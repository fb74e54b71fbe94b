#pragma once

/// A tensor on a GPU takes the first of these routes that works.
///
/// 1. **`copy`**, when both tensors are in one runtime and one CUDA context.
/// 2. **`ipc`** (CUDA IPC), when both are on GPUs of one host that can reach each other. It works
///    for `cudaMalloc` memory, and for `cuMemMap` chunks that allow a POSIX or a fabric handle, as
///    in PyTorch's expandable segments. The owner must be running for the first transfer with each
///    buffer.
/// 3. **`rdma`** (GPUDirect), when the NIC can register the memory by dma-buf, or else through
///    nvidia-peermem. The owner is needed as for host memory.
/// 4. **`staging`** through host memory, when nothing else works: over TCP or libfabric, for
///    managed or pooled memory, without GPUDirect, or when the other tensor is in host memory on
///    the same host. If it is the owner's memory that is staged, the owner must be running.
///
/// `shardwire doctor` tries each GPU, and names its routes with the reasons. The `gpu` part of the
/// runtime's statistics has the bytes and registrations by route, and the latest reason for which
/// each route was passed over. The settings `gpu_ipc` and `gpu_direct` can turn a route off.
///
/// A pull that casts between two GPUs of one host reads straight from the mapped memory. Where
/// there is no mapping, the owner casts the tensor and the reader reads the result.
///
/// ### Staging
///
/// Staged bytes go through slots of pinned host memory, of up to 8 MiB each. Slots are pinned and
/// used four at a time, so that copies and transfers overlap. They still move over the best back
/// end, including verbs.
///
/// Half of the setting `staging_budget` is for a runtime's own transfers, and half for those of its
/// peers. One peer gets at most a quarter of either half. A peer that freezes loses its slots after
/// `frozen_after`, if others are waiting.

// Staging sits above the back ends. Each chunk is an operation of its own on host memory, with the
// usual retries and failover. An owner lends a slot as an ordinary buffer (protocol.hpp), so
// generations and grants protect it. The last step of a write, the copy to the GPU, is asynchronous
// at the owner, and a fence waits for it.

#include "shardwire/transport/engine/engine.hpp"
#include "shardwire/transport/engine/transfer.hpp"

namespace shardwire::staging {

/// Pieces of one peer's that no back end can move as they are. They must outlive the transfer.
struct staged_work {
  engine_core& core;
  direction way;
  std::vector<transfer_piece*> pieces;
  std::shared_ptr<transfer_progress> progress;

  const peer_id& peer() const { return pieces.front()->remote.owner(); }
};

/// On the loop, for local memory on a GPU: through this engine's pinned slots.
future<transfer_report> stage_here(staged_work work);

/// On the loop, for a peer's memory on a GPU: through slots that the peer lends.
future<transfer_report> stage_at_owner(staged_work work);

} // namespace shardwire::staging
