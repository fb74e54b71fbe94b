#pragma once

/// Tensors in the memory of this process.

#include <cstddef>
#include <memory>

#include "shardwire/tensor/core/geometry.hpp"

namespace shardwire {

/// The kinds of memory that a tensor can be in.
enum class device_kind : uint8_t {
  /// Host memory.
  cpu,
  /// The memory of a CUDA GPU.
  cuda,
};

/// Where a tensor's memory is. The default is the host.
struct device {
  /// Whether it is host memory or a GPU's.
  device_kind kind = device_kind::cpu;
  /// The GPU's number in this process, as in "cuda:1".
  int32_t index = 0;

  bool operator==(const device&) const = default;
};

/// A tensor in this process's memory, with any strides. Make one with `view::dense` for memory that
/// you have, or with `view::allocate`. Memory from `allocate_shareable` is the fastest for other
/// processes on the same host to read.
///
/// Copying a view copies no elements: the copies share the memory and its `owner`. Any number of
/// threads may read one view object, as long as none changes it. Nothing synchronises access to the
/// elements.
struct view {
  /// The address from which `geometry` counts. For a GPU it is a device address.
  std::byte* base = nullptr;
  /// The dtype, shape, strides and offset.
  shardwire::geometry geometry;
  /// Keeps the memory alive. Shardwire holds a copy until no transfer can touch the memory any
  /// more. A view that is exposed as a buffer, or is used in a `weight`, must have an owner. Any
  /// other view may lack one, and its memory must then outlive the transfer or batch that uses it.
  std::shared_ptr<void> owner;
  /// Where the memory is. Set it yourself when you make a view of GPU memory.
  shardwire::device device;

  /// A row-major view of the host memory at `data`, which `owner` keeps alive. It checks nothing:
  /// an invalid shape is reported by the operation that uses the view.
  static view dense(void* data, dtype type, dims shape, std::shared_ptr<void> owner);

  /// Allocates a row-major tensor of zeros in ordinary host memory, which is freed with the last
  /// copy of its `owner`. Fails with `errc::invalid_argument` if `byte_count` refuses the shape,
  /// and with `errc::limit` if there is not enough memory.
  static expected<view> allocate(dtype type, dims shape);

  /// The address of the first element. It does not check `T` against the dtype.
  template <class T = std::byte>
  T* data() const {
    return reinterpret_cast<T*>(base + geometry.offset * size_of(geometry.type));
  }

  /// The same memory, owner and device with the geometry `other`. It does not check that the new
  /// elements lie inside the memory.
  view with(shardwire::geometry other) const { return {base, std::move(other), owner, device}; }

  /// A view of some indices of one dimension. `geometry::slice` has the arguments and errors.
  expected<view> slice(size_t dimension, int64_t start, int64_t stop, int64_t step = 1) const;
  /// A view of a rectangular part. `geometry::block` has the arguments and errors.
  expected<view> block(const dims& first, const dims& size) const;
  /// A view with two dimensions exchanged. `geometry::transpose` has the arguments and errors.
  expected<view> transpose(size_t first, size_t second) const;
};

/// Internal. Refuses a view that is malformed. Returns its hull.
expected<byte_range> check_readable(const view& tensor);

/// Internal. As `check_readable`, and also refuses a view whose elements may share addresses.
expected<byte_range> check_writable(const view& tensor);

/// Internal. The same two checks for CPU kernels, which also refuse a view that is not in host
/// memory.
expected<byte_range> check_source(const view& tensor);
expected<byte_range> check_target(const view& tensor);

} // namespace shardwire
