#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "shardwire/tensor/core/geometry.hpp"

namespace shardwire {

/// Named dimensions over ranks, which count row-major. With no dimensions there is one rank.
struct mesh_shape {
  std::vector<std::string> names;
  dims sizes;

  static constexpr int64_t max_ranks = 1 << 20;

  /// Reads "dp=2,tp=3".
  static expected<mesh_shape> parse(std::string_view text);

  int64_t ranks() const { return element_count(sizes); }
  dims coordinates(int64_t rank) const;
};

std::string to_string(const mesh_shape& mesh);

} // namespace shardwire
