#pragma once

// GPU memory that no back end can reach goes through pinned host memory. Each chunk is a transfer
// of its own, which finds its own back end. Both functions run on the loop; the pieces must outlive
// their result, which comes once memory is quiet.

#include "shardwire/transport/counters.hpp"
#include "shardwire/transport/transfer.hpp"

namespace shardwire {
struct engine_core;
}

namespace shardwire::staging {

/// For pieces of one peer whose local side is on a GPU.
future<transfer_report> stage_here(engine_core& core, direction way,
                                   std::vector<transfer_piece*> pieces);

/// For pieces of one peer whose remote side is on a GPU. Worth another try after `connection_lost`.
future<transfer_report> stage_at_owner(engine_core& core, direction way,
                                       std::vector<transfer_piece*> pieces);

} // namespace shardwire::staging
