#pragma once

/// The shape of a mesh of ranks.

#include <string>
#include <string_view>
#include <vector>

#include "shardwire/tensor/core/geometry.hpp"

namespace shardwire {

/// Arranges ranks along named dimensions, like PyTorch's `DeviceMesh`. Ranks count in row-major
/// order, so in "dp=2,tp=3" rank 4 has the coordinates `[1, 1]`. A mesh with no dimensions has one
/// rank.
///
/// It is a plain value: any number of threads may read one, as long as none changes it.
struct mesh_shape {
  /// The name of each dimension.
  std::vector<std::string> names;
  /// The number of ranks along each dimension.
  dims sizes;

  /// The most ranks that a mesh may have: 1,048,576.
  static constexpr int64_t max_ranks = 1 << 20;

  /// Parses `text` such as "dp=2,tp=3". A name consists of letters, digits and underscores. Fails
  /// with `errc::invalid_argument` if the text has another form, repeats a name, has a size below
  /// 1, or exceeds `max_ranks` or `max_dimensions`.
  static expected<mesh_shape> parse(std::string_view text);

  /// The number of ranks, which is the product of the sizes.
  int64_t ranks() const { return element_count(sizes); }
  /// The position of `rank` along each dimension. `rank` must be from 0 to `ranks() - 1`.
  dims coordinates(int64_t rank) const;
};

/// Formats `mesh` as in "dp=2,tp=3".
std::string to_string(const mesh_shape& mesh);

} // namespace shardwire
