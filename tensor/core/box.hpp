#pragma once

/// Rectangular parts of tensors. These are plain values: any number of threads may read one, as
/// long as none changes it.

#include <tuple>
#include <vector>

#include "shardwire/tensor/core/geometry.hpp"

namespace shardwire {

/// A rectangular part of a tensor. For example, `box{{0, 8}, {4, 8}}` is what Python writes as
/// `[0:4, 8:16]`.
struct box {
  /// The index of its first element in the whole tensor.
  dims offset;
  /// Its size along each dimension.
  dims shape;

  /// The box that covers all of a tensor of `shape`.
  static box whole(const dims& shape) { return {dims(shape.size()), shape}; }

  /// The number of elements in the box.
  int64_t elements() const { return element_count(shape); }
  /// Whether the box lies inside a tensor of `tensor_shape`, and has as many dimensions.
  bool fits(const dims& tensor_shape) const;

  bool operator==(const box&) const = default;
  bool operator<(const box& other) const {
    return std::tie(offset, shape) < std::tie(other.offset, other.shape);
  }
};

/// Formats `region` as in "[0:4, 8:16]".
std::string to_string(const box& region);

/// Whether two boxes of one tensor have an element in common.
bool overlap(const box& left, const box& right);

/// The common part of two boxes, which must overlap.
box intersect(const box& left, const box& right);

/// Internal. Appends disjoint boxes that cover `whole` except for `part`, which lies inside it.
void append_difference(box whole, const box& part, std::vector<box>& result);

/// Internal. Disjoint boxes that cover the elements of `whole` that are in none of `parts`.
std::vector<box> difference(const box& whole, const std::vector<box>& parts);

} // namespace shardwire
