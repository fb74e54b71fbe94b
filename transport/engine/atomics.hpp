#pragma once

#include "shardwire/transport/engine/engine_core.hpp"

namespace shardwire {

/// Sends one atomic to the buffer's owner, once. `request` needs only its operation and operands.
future<uint64_t> start_atomic(engine_core& core, const handle& word, atomic_request request,
                              std::optional<duration> timeout);

} // namespace shardwire
