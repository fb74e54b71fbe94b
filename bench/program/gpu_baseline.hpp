#pragma once

#include "shardwire/transport/cuda/memory.hpp"

namespace shardwire {

/// Seconds for what `cudaMemcpy` does, between addresses of device or pinned memory.
expected<double> time_plain_gpu_copy(cuda::context home, std::byte* target, const std::byte* source,
                                     int64_t bytes);

} // namespace shardwire
