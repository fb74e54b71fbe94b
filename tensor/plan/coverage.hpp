#pragma once

#include "shardwire/tensor/plan/offer_index.hpp"

namespace shardwire {

/// A part of a wanted box, and the replicas that hold all of it.
struct covered_part {
  box region;
  std::vector<offer_index::holding> holders;
  std::vector<offer_index::holding> overlapping; ///< Holders of other boxes that have some of it.
};

/// Refuses a form whose memory or box is malformed.
expected<void> check_form(const binding_form& form);

/// Cuts a wanted box into parts that one tensor's holders can fill, so that each element is in
/// exactly one. A part is cut further, for replicas to share, down to `smallest_split` bytes.
expected<std::vector<covered_part>> cover(std::span<const catalog* const> sources,
                                          std::vector<offer_index::holding> holders,
                                          const binding_form& wanted, int64_t smallest_split);

} // namespace shardwire
