#pragma once

#include <cstddef>
#include <memory>

#include "shardwire/tensor/core/geometry.hpp"

namespace shardwire {

enum class device_kind : uint8_t { cpu, cuda };

struct device {
  device_kind kind = device_kind::cpu;
  int32_t index = 0;

  bool operator==(const device&) const = default;
};

/// A tensor in this process's memory, in any strides.
struct view {
  std::byte* base = nullptr;
  shardwire::geometry geometry;
  /// Keeps the memory alive. Shardwire holds it until no transfer can touch the memory any more.
  /// A buffer needs one. Without one, the memory must outlive the transfer or batch that uses it.
  std::shared_ptr<void> owner;
  shardwire::device device;

  /// A row-major view of existing memory.
  static view dense(void* data, dtype type, dims shape, std::shared_ptr<void> owner);

  /// A row-major tensor of zeros in ordinary memory.
  static expected<view> allocate(dtype type, dims shape);

  /// The first element.
  template <class T = std::byte>
  T* data() const {
    return reinterpret_cast<T*>(base + geometry.offset * size_of(geometry.type));
  }

  /// The same memory in another geometry.
  view with(shardwire::geometry other) const { return {base, std::move(other), owner, device}; }

  expected<view> slice(size_t dimension, int64_t start, int64_t stop, int64_t step = 1) const;
  expected<view> block(const dims& first, const dims& size) const;
  expected<view> transpose(size_t first, size_t second) const;
};

/// Refuses a view that is malformed. Gives its hull.
expected<byte_range> check_readable(const view& tensor);

/// As `check_readable`, and also refuses a view whose elements may share addresses.
expected<byte_range> check_writable(const view& tensor);

/// The same two for the CPU, which also refuse a view that is not in host memory.
expected<byte_range> check_source(const view& tensor);
expected<byte_range> check_target(const view& tensor);

} // namespace shardwire
