#pragma once

#include "shardwire/tensor/layout/mesh_shape.hpp"

namespace shardwire {

/// Internal. Some of a mesh's processes, arranged in named dimensions. `basic_mesh` documents the
/// operations.
struct mesh_view {
  mesh_shape shape;
  dims processes; ///< For each rank of the view, row-major, its rank in the whole mesh.

  static mesh_view whole(mesh_shape shape);

  /// An index removes its dimension, and a range keeps it. Negative numbers count from the end.
  expected<mesh_view> slice(const std::string& dimension, int64_t index) const;
  expected<mesh_view> slice(const std::string& dimension, int64_t start, int64_t stop,
                            int64_t step = 1) const;

  /// Such as "dp=0,tp=2:4" or "gpus=::2". The empty text changes nothing.
  expected<mesh_view> slice(std::string_view selection) const;

  /// `into` is such as "dp=2,tp=4", and must have as many ranks as the dimension.
  expected<mesh_view> split(const std::string& dimension, std::string_view into) const;
  expected<mesh_view> flatten(const std::string& name) const;
  expected<mesh_view> rename(const std::string& from, const std::string& to) const;
};

/// Internal. The coordinates of a rank, such as "dp=1,tp=0".
std::string coordinates_text(const mesh_shape& shape, int64_t rank);

/// Internal. Formats ranks that are in rising order, such as "0-3,7".
std::string ranks_text(const dims& ranks);

} // namespace shardwire
