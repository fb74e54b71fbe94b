#pragma once

#include "shardwire/tensor/core/box.hpp"

namespace shardwire {

/// Cuts a shape into numbered slabs. Each is a box of a bounded number of elements, and together
/// they follow the shape's row-major order. Whoever knows the shape and the bound cuts alike.
class slab_grid {
public:
  /// The shape must have elements.
  slab_grid(dims shape, int64_t most_elements);

  int64_t count() const { return element_count(counts_); }
  box at(int64_t number) const;

  /// The numbers of the slabs that overlap a box of the shape, rising.
  dims overlapping(const box& region) const;

private:
  dims shape_;
  dims steps_;  ///< The shape of a slab that no edge cuts short.
  dims counts_; ///< Of slabs along each dimension.
};

/// The index of the element that has this place in a shape's row-major order.
dims index_at(const dims& shape, int64_t place);

/// The same box, counted from the first index of another.
box relative_to(box part, const box& whole);

} // namespace shardwire
