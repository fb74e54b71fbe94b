#pragma once

/// Shapes and strides. These are plain values: any number of threads may read one, as long as none
/// changes it.

#include <cstdint>
#include <string>
#include <vector>

#include "shardwire/base/error.hpp"
#include "shardwire/tensor/core/dtype.hpp"

namespace shardwire {

/// One number per dimension: a shape, an index or strides.
using dims = std::vector<int64_t>;

/// The most dimensions that a tensor or a mesh may have.
inline constexpr size_t max_dimensions = 32;

/// Formats `values` as in "[2, 3]".
std::string to_string(const dims& values);

/// The number of elements in a tensor of `shape`. It does not check for overflow, so pass only a
/// shape that `byte_count` accepts.
int64_t element_count(const dims& shape);

/// The bytes in a dense tensor of this `type` and `shape`. Fails with `errc::invalid_argument` if a
/// size is negative, there are more than `max_dimensions`, or the result overflows.
expected<int64_t> byte_count(dtype type, const dims& shape);

/// A range of bytes, as offsets from some base address.
struct byte_range {
  /// The offset of the first byte.
  int64_t begin = 0;
  /// The offset just past the last byte.
  int64_t end = 0;

  /// The number of bytes.
  int64_t size() const { return end - begin; }
  bool operator==(const byte_range&) const = default;
};

/// Where a tensor's elements lie, relative to some base address. The element with index `i` is
/// `offset + sum(i[d] * strides[d])` elements from that address.
///
/// The other methods assume a geometry that `hull` accepts. Those that return a geometry describe
/// the same memory, and copy no elements.
struct geometry {
  /// The type of the elements.
  dtype type = dtype::u8;
  /// The size of each dimension. It is empty for a scalar.
  dims shape;
  /// The step along each dimension, in elements. Negative and zero strides are allowed.
  dims strides;
  /// The distance from the base address to the first element, in elements.
  int64_t offset = 0;

  /// Internal. Lists the fields for serialisation.
  static void fields(auto& self, auto& visit) {
    visit(self.type, self.shape, self.strides, self.offset);
  }

  /// A row-major geometry with no gaps, like that of a contiguous PyTorch tensor.
  static geometry dense(dtype type, dims shape);

  /// The number of elements.
  int64_t elements() const { return element_count(shape); }
  /// The bytes in the elements. Gaps between them do not count.
  int64_t bytes() const { return elements() * size_of(type); }
  /// Whether the elements lie in row-major order with no gaps.
  bool is_dense() const;

  /// The smallest range of bytes that holds every element. Fails with `errc::invalid_argument` if
  /// there is not one stride for each dimension, `byte_count` refuses the shape, or an offset
  /// overflows.
  expected<byte_range> hull() const;

  /// Whether two elements might share an address, as in a tensor that was expanded with a stride of
  /// 0. It is false for every slice and transpose of a dense tensor.
  bool may_overlap_itself() const;

  /// Selects the indices `start`, `start + step`, ... of `dimension`, up to but not including
  /// `stop`. A negative `step` walks backwards, and `stop` may then be -1 to include index 0.
  /// Unlike in Python, indices are never clamped or counted from the end: it fails with
  /// `errc::invalid_argument` if the dimension does not exist, or the bounds lie outside it or in
  /// the wrong order for `step`.
  expected<geometry> slice(size_t dimension, int64_t start, int64_t stop, int64_t step = 1) const;

  /// Selects the block of shape `size` whose first index is `first`. Fails with
  /// `errc::invalid_argument` if the block does not lie inside the shape.
  expected<geometry> block(const dims& first, const dims& size) const;

  /// Exchanges the dimensions `first` and `second`. Fails with `errc::invalid_argument` if either
  /// does not exist.
  expected<geometry> transpose(size_t first, size_t second) const;

  bool operator==(const geometry&) const = default;
};

} // namespace shardwire
