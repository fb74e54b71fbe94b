#pragma once

#include "shardwire/transport/engine/engine_core.hpp"

namespace shardwire {

/// Opens the best channel to each peer, as a transfer would, and says what it found.
future<group_locality> locate_peers(engine_core& core, std::vector<peer_id> peers);

} // namespace shardwire
