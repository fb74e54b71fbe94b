#pragma once

#include <memory>
#include <vector>

#include "shardwire/tensor/kernels/digest.hpp"
#include "shardwire/transport/engine/engine.hpp"

namespace shardwire {

/// One digest for each part, on the engine's copy threads and on GPUs. Little work on the host is
/// done before this returns. It waits for no stream of the caller's. Once the future is done, after
/// a cancel too, no memory is read any more and `parts` has been let go.
future<std::vector<digest>> digest_in_background(
    engine& transfers, std::shared_ptr<const std::vector<digest_part>> parts, uint64_t seed = 0);

} // namespace shardwire
