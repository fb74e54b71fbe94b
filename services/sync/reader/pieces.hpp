#pragma once

#include "shardwire/services/sync/reader/proof.hpp"

namespace shardwire::sync {

/// A box that a plan reads from one of its shares. Deltas and stripes go piece by piece.
struct piece {
  uint32_t share = 0;
  box_read read;
  uint32_t form = 0; ///< Equal for pieces with the same box and dtype.
};

/// The plan's reads unmerged, so that each is a box. It takes each box from the source that the
/// plan reads, since the planner is a pure function.
expected<const read_plan*> boxes_of(sync_plan& plan, const catalog& wanted);

/// Cuts each of the plan's boxes into those that `cut` gives for it and the entry that wants it.
expected<std::vector<piece>> cut_into_pieces(
    sync_plan& plan, const catalog& wanted,
    const std::function<std::vector<box>(uint32_t target_entry, const box&)>& cut);

inline uint32_t buffer_of(const catalog& wanted, const piece& one) {
  return wanted.entries[one.read.target_entry].buffer;
}

digest_form digest_form_of(const catalog& wanted, const piece& one);

/// Where a piece lies in the reader's memory.
digest_part own_part(const catalog& wanted, const buffer_set& memory, const piece& one);

/// For each share, a request about its pieces, in their order.
std::vector<ask_digests> requests_about(const catalog& wanted, size_t shares,
                                        const std::vector<const piece*>& pieces);

} // namespace shardwire::sync
