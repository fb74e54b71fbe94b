#pragma once

#include "shardwire/tensor/kernels/delta_scan.hpp"
#include "shardwire/transport/cuda/memory.hpp"
#include "shardwire/transport/engine/engine.hpp"

namespace shardwire {

/// `scan_slab` for the chosen slabs, whose copies are in one context. The GPU casts, compares and
/// digests, and only the changes come to the host, to be encoded. The lists must outlive it.
future<void> scan_on_gpu(engine& transfers, cuda::context home, std::vector<delta_scan>& scans,
                         const std::vector<view>& now, const std::vector<size_t>& chosen,
                         view& kept_scratch);

} // namespace shardwire
