#pragma once

// Quantising on the engine's copy threads and on GPUs, wherever each box is. These are coroutines,
// and end only when no memory is touched any more.

#include "shardwire/tensor/kernels/quantise.hpp"
#include "shardwire/transport/engine/engine.hpp"

namespace shardwire {

/// For each box, the values of its place's `measured` areas.
future<std::vector<std::vector<uint32_t>>> measure_in_background(
    engine& transfers, std::vector<quantise_source> boxes);

future<void> quantise_in_background(engine& transfers, std::vector<quantise_job> jobs);

} // namespace shardwire
