#pragma once

// Deltas: the elements that differ between two versions of a tensor, by their bits.

#include <optional>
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

/// A delta in the form that is quickest to apply.
struct change_list {
  std::vector<uint32_t> positions;
  std::vector<std::byte> steps; ///< One element for each position.
};

/// Reads any number of blocks, for a target of this dtype and size. Nothing if they are malformed
/// or reach outside it.
std::optional<change_list> decode_changes(std::string_view delta, const geometry& target);

/// To host memory in any strides, of the dtype and size that the list was decoded for.
void apply_changes(const change_list& changes, const view& target);

} // namespace shardwire
