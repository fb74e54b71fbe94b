#pragma once

#include "shardwire/transport/engine/engine.hpp"
#include "shardwire/transport/engine/transfer.hpp"

namespace shardwire::staging {

/// Pieces of one peer's that no back end can move as they are. They must outlive the transfer.
struct staged_work {
  engine_core& core;
  direction way;
  std::vector<transfer_piece*> pieces;
  std::shared_ptr<transfer_progress> progress;

  const peer_id& peer() const { return pieces.front()->remote.owner(); }
};

/// On the loop, for local memory on a GPU: through this engine's pinned slots.
future<transfer_report> stage_here(staged_work work);

/// On the loop, for a peer's memory on a GPU: through slots that the peer lends.
future<transfer_report> stage_at_owner(staged_work work);

} // namespace shardwire::staging
