#pragma once

// Finding and applying deltas, on the engine's copy threads and on GPUs.

#include "shardwire/tensor/kernels/delta.hpp"
#include "shardwire/tensor/kernels/delta_scan.hpp"
#include "shardwire/transport/cuda/memory.hpp"
#include "shardwire/transport/engine/engine.hpp"

namespace shardwire {

/// GPU memory that scans reuse, since freeing it waits for all work on the GPU.
using scan_scratch = std::map<cuda::context, view>;

/// Scans each slab against its view in `now`, on the device that has the slab's copy. The arguments
/// must outlive it, and no other scan may use `scratch` meanwhile.
future<void> scan_in_background(engine& transfers, std::vector<delta_scan>& scans,
                                const std::vector<view>& now, scan_scratch& scratch);

/// A delta, and the memory that it is for.
struct patch {
  digest_part target;
  digest base = 0; ///< What the target digests to before it.
  std::string tensor;
  change_list changes;
};

/// Gives each patch the changes of its delta, which is bytes on the host. Both must outlive it.
future<void> decode_in_background(engine& transfers, const std::vector<view>& deltas,
                                  std::vector<patch>& patches);

enum class base_check : uint8_t { done_already, before_each };

/// The patches must not overlap, and must outlive it. A base that differs is an `errc::mismatch`.
future<void> patch_in_background(engine& transfers, const std::vector<patch>& patches,
                                 base_check check);

} // namespace shardwire
