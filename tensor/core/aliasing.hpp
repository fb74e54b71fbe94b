#pragma once

#include <optional>
#include <span>
#include <utility>

#include "shardwire/tensor/core/view.hpp"

namespace shardwire {

/// The indices of two views that share a byte, if any do. It is exact, so interleaved views such as
/// the column blocks of one matrix pass. The views must be ones that `check_writable` accepts.
std::optional<std::pair<size_t, size_t>> find_overlap(std::span<const view> tensors);

} // namespace shardwire
