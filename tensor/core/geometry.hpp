#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "shardwire/base/error.hpp"
#include "shardwire/tensor/core/dtype.hpp"

namespace shardwire {

/// One number per dimension: a shape, an index or strides.
using dims = std::vector<int64_t>;

inline constexpr size_t max_dimensions = 32;

/// Such as "[2, 3]".
std::string to_string(const dims& values);

/// The product of a shape that `byte_count` accepts.
int64_t element_count(const dims& shape);

/// Refuses negative sizes, too many dimensions and products that overflow.
expected<int64_t> byte_count(dtype type, const dims& shape);

/// The bytes from `begin` up to, but not including, `end`.
struct byte_range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool operator==(const byte_range&) const = default;
};

/// Where a tensor's elements lie, relative to some base address.
struct geometry {
  dtype type = dtype::u8;
  dims shape;
  dims strides;       ///< In elements; negative and zero strides are allowed.
  int64_t offset = 0; ///< Of the first element, in elements.

  static void fields(auto& self, auto& visit) {
    visit(self.type, self.shape, self.strides, self.offset);
  }

  /// Row-major with no gaps.
  static geometry dense(dtype type, dims shape);

  int64_t elements() const { return element_count(shape); }
  int64_t bytes() const { return elements() * size_of(type); }
  bool is_dense() const;

  /// The smallest range that holds every element. Refuses a geometry that is malformed or
  /// overflows; the other members assume one that passes.
  expected<byte_range> hull() const;

  /// False if no two elements can share an address, as in any slice or transpose of a dense tensor.
  bool may_overlap_itself() const;

  /// The indices `start`, `start + step`, ... of one dimension, up to but not including `stop`.
  expected<geometry> slice(size_t dimension, int64_t start, int64_t stop, int64_t step = 1) const;

  /// The block of shape `size` whose first index is `first`.
  expected<geometry> block(const dims& first, const dims& size) const;

  expected<geometry> transpose(size_t first, size_t second) const;

  bool operator==(const geometry&) const = default;
};

} // namespace shardwire
