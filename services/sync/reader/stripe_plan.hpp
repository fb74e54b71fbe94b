#pragma once

#include "shardwire/services/sync/reader/pieces.hpp"

namespace shardwire::sync {

/// A reader's pieces, sorted into its swarm's stripes.
///
/// Each tensor is cut into slabs, and each slab belongs to a stripe. That depends only on names,
/// shapes and the size of the model, so readers of all layouts agree on it without a word.
struct stripe_plan {
  static expected<stripe_plan> of(sync_plan& plan, const catalog& wanted);

  /// What a relay has of a box of one of the reader's entries, as reads from the relay's entries.
  /// It gives the rest of the box.
  std::vector<box> find_in(const catalog& relay, const buffer_mask& withheld, const catalog& wanted,
                           uint32_t target_entry, std::vector<box> missing,
                           std::vector<box_read>& reads);

  std::string swarm;
  std::vector<piece> pieces;
  std::vector<std::vector<uint32_t>> stripes; ///< The numbers of each one's pieces.
  std::vector<uint32_t> samples;              ///< As in `join`.
  /// For each list of names that relays have, the number there of each of the reader's.
  std::map<std::shared_ptr<const catalog::name_list>, std::vector<std::optional<uint32_t>>>
      numberings;
};

/// Runtimes with the same key share a link to the network.
std::string host_of(const peer_id& peer);

} // namespace shardwire::sync
