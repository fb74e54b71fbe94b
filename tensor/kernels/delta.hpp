#pragma once

// Deltas: the elements that differ between two versions of a tensor, by their bits.

#include <span>
#include <string>

#include "shardwire/tensor/core/view.hpp"

namespace shardwire {

/// One element that differs between two versions of a tensor.
struct element_change {
  uint32_t position = 0; ///< In row-major order.
  uint64_t step = 0;     ///< The new bits less the old, as a signed number of the element's size.
};

/// Whether changes to elements of this dtype can be found and applied.
bool has_deltas(dtype type);

/// Makes `count` contiguous elements of `base` equal to those of `now`, bit for bit, and lists the
/// changes. If more than `most` differ it gives false, and the list is incomplete.
bool find_changes(const std::byte* now, std::byte* base, int64_t size, int64_t count, int64_t most,
                  std::vector<element_change>& found);

/// Appends one block for changes whose positions rise. Their numbers take bits by their sizes, with
/// parameters that are chosen for the block. So a step of one last place takes about two bits, a
/// random one as many as its element, and a gap of about 100 elements a little over eight.
void encode_changes(std::span<const element_change> changes, std::string& delta);

/// Applies any number of blocks, in order, to host memory in any strides. False if they are
/// malformed or reach outside it; some may have been applied by then.
bool apply_changes(std::string_view delta, const view& target);

} // namespace shardwire
