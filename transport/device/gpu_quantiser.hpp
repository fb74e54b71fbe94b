#pragma once

// The part of "background_quantise.hpp" for the chosen boxes, which are in one GPU's context. Every
// reference must outlive the work.

#include "shardwire/tensor/kernels/quantise.hpp"
#include "shardwire/transport/cuda/memory.hpp"
#include "shardwire/transport/engine/engine.hpp"

namespace shardwire {

future<void> measure_on_gpu(engine& transfers, cuda::context home,
                            const std::vector<quantise_source>& boxes,
                            const std::vector<size_t>& chosen,
                            std::vector<std::vector<uint32_t>>& values);

future<void> quantise_on_gpu(engine& transfers, cuda::context home, std::vector<quantise_job>& jobs,
                             const std::vector<size_t>& chosen);

} // namespace shardwire
