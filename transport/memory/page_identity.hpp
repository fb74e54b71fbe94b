#pragma once

/// Offloading, and the sleep mode of an inference engine, free a tensor's memory and later map new
/// pages at the same address, while views of it live on. A NIC's registration, or a peer's mapping
/// of GPU memory, would still reach the old pages. Shared memory and TCP reach host memory by its
/// address, so they are not affected. Nor is shareable memory.
///
/// For ordinary host memory under RDMA, and for GPU memory, Shardwire does the following.
///
/// - **The destination of a read, on the host.** Before a read through an older registration, the
///   CPU writes a random marker into each page of the destination. If a marker survives the read,
///   the memory is registered again and read again. Markers lie only in bytes that the read is
///   about to fill, and a read that fails puts back what they covered.
/// - **The source of a write, or a new buffer, on the host.** The memory is registered again each
///   time, also for a prepared batch, unless the rules for scanners show that its pages are the
///   same.
/// - **Any of those on a GPU.** The driver's id of each allocation is compared at every transfer
///   and for every new buffer. If it has changed, the memory is registered again, and peers map it
///   again.
/// - **A zero-copy publisher's weights.** `retract` ends their registrations, and `publish` makes
///   new ones. On a GPU, `retract` also waits for peers to close their mappings, so that the memory
///   can really be freed. Snapshots keep their registrations and mappings, which saves each pull
///   that work.
/// - **A subscriber's weights.** `invalidate` ends their registrations, and on a GPU waits for
///   peers' mappings too. Without it, the next pull finds out as any read does.
///
/// A buffer that is still open is not covered, because peers read and write it without its owner
/// taking part. Keep its pages mapped until you drop it. If they are replaced all the same, its
/// handle reaches the old pages by RDMA or CUDA IPC until the drop. Only a read into that host
/// memory finds this out, and it then makes the handle stale.

// This header compares the driver's ids of GPU memory. The kernel gives an ordinary process no such
// ids for host memory, so page_probe.hpp marks a read's destination instead. Memory that neither
// can check is registered again.

#include "shardwire/transport/memory/registration.hpp"

namespace shardwire {

/// In order from best to worst.
enum class page_state : uint8_t { same, unknown, replaced };

/// The driver's allocations that make up a range. Empty for host memory.
std::vector<gpu_block> gpu_blocks_in(const memory_range& range);

/// Whether a part of a region still has the pages that it had when the region was made. That is
/// unknown for ordinary host memory that a NIC holds. It asks the driver about GPU memory.
page_state check_pages(const region& home, address_range range);
page_state check_pages(const pin& memory);

/// Equal for two pins of GPU memory only if they lie in the very same allocations.
uint64_t gpu_identity(const pin& memory);

} // namespace shardwire
