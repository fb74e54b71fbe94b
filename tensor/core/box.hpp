#pragma once

#include <tuple>
#include <vector>

#include "shardwire/tensor/core/geometry.hpp"

namespace shardwire {

/// A rectangular part of a tensor.
struct box {
  dims offset; ///< Its first index.
  dims shape;

  static box whole(const dims& shape) { return {dims(shape.size()), shape}; }

  int64_t elements() const { return element_count(shape); }
  bool fits(const dims& tensor_shape) const;

  bool operator==(const box&) const = default;
  bool operator<(const box& other) const {
    return std::tie(offset, shape) < std::tie(other.offset, other.shape);
  }
};

/// Such as "[0:4, 8:16]".
std::string to_string(const box& region);

bool overlap(const box& left, const box& right);

/// The common part of two boxes that overlap.
box intersect(const box& left, const box& right);

/// Appends disjoint boxes that cover `whole` except for `part`, which lies inside it.
void append_difference(box whole, const box& part, std::vector<box>& result);

/// Disjoint boxes that cover what none of `parts` covers of `whole`.
std::vector<box> difference(const box& whole, const std::vector<box>& parts);

} // namespace shardwire
