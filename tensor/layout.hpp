#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shardwire/tensor/checkpoint.hpp"
#include "shardwire/tensor/placement.hpp"

namespace shardwire {

/// How each tensor of one model lies on one mesh.
struct layout {
  mesh_shape mesh;
  std::vector<placements> tensors; ///< In the model's order.

  /// Applies a shorthand such as "dp=2,tp=3", or the JSON file of that name, to a model.
  /// The empty text puts everything on one rank.
  static expected<layout> resolve(const std::string& shorthand_or_file, const checkpoint& model);
};

} // namespace shardwire
