#pragma once

#include <vector>

#include "shardwire/tensor/core/view.hpp"
#include "shardwire/tensor/kernels/cast.hpp"
#include "shardwire/tensor/kernels/copy.hpp"

namespace shardwire {

/// Copies between two host views of one shape that do not overlap, in any strides, and casts to the
/// target's dtype as PyTorch does. A finite value that becomes infinite is an error.
expected<void> convert(const view& source, const view& target);

/// Its checks, for views on any device.
expected<void> check_conversion(const view& source, const view& target);

/// `convert` for views that are known to pass its checks.
cast_overflow convert_unchecked(const view& source, const view& target,
                                store_kind stores = store_kind::cached);

/// Two geometries of one shape.
struct geometry_pair {
  geometry from;
  geometry to;
};

/// Cuts a copy into blocks of at most `max_bytes` of `to`. Their dimensions are reordered so that
/// row-major order is the order of addresses in `to`.
std::vector<geometry_pair> cut_into_blocks(const geometry& from, const geometry& to,
                                           int64_t max_bytes);

} // namespace shardwire
