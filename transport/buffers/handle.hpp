#pragma once

/// A handle names a buffer, or a part of one. Whoever holds it can pass it to `read`, `write` or an
/// atomic of their own runtime.

#include <memory>
#include <string>
#include <string_view>

#include "shardwire/transport/buffers/descriptor.hpp"

namespace shardwire {

/// Names a tensor in some process's memory. It holds the owner's address, the buffer's identity and
/// rights, the dtype, shape and strides, and what each back end needs to reach the memory.
///
/// It is a plain value: copy it, slice it without asking the owner, and send it in a CAF message or
/// as bytes. No method blocks or uses the network, and several threads may use one handle at once.
/// It does not keep the buffer alive.
class handle {
public:
  /// An empty handle. A transfer through it fails with `errc::invalid_argument`.
  handle();

  /// Internal. Refuses a geometry that reaches outside the buffer.
  static expected<handle> make(std::shared_ptr<const buffer_descriptor> buffer,
                               shardwire::geometry layout);

  /// Reads what `to_bytes` gave, in any process. It does not check that the buffer still exists.
  /// Fails with `errc::invalid_argument` if the bytes are not a handle or are damaged, and with
  /// `errc::protocol` if they come from a release with another format.
  static expected<handle> from_bytes(std::string_view bytes);
  /// The handle as bytes, which can travel by any means, such as a file or `torch.distributed`.
  /// They begin with "SWH" and a format version. They end in a checksum, because one flipped bit in
  /// an address would otherwise read the wrong memory and succeed.
  std::string to_bytes() const;

  /// False for an empty handle. A stale handle is still true.
  explicit operator bool() const { return buffer_->generation != 0; }
  /// What all handles of the buffer share, such as its `name`, `rights`, `device` and `size`.
  const buffer_descriptor& descriptor() const { return *buffer_; }
  /// The address of the runtime that owns the buffer.
  const peer_id& owner() const { return buffer_->owner; }

  /// The dtype, shape, strides and offset of the part that this handle names. The offset counts
  /// from the buffer's lowest address.
  const shardwire::geometry& geometry() const { return geometry_; }

  /// The same buffer seen through the geometry `other`, which may have another dtype or shape.
  /// Fails with `errc::access` if it reaches outside the buffer, and with `errc::invalid_argument`
  /// if it is not a valid geometry.
  expected<handle> with(shardwire::geometry other) const { return make(buffer_, std::move(other)); }

  /// The indices from `start` up to but not including `stop`, in steps of `step`, along
  /// `dimension`. Unlike in Python, indices do not count from the end and are not clipped. A
  /// negative `step` goes backwards, and `stop` may then be -1. Fails with `errc::invalid_argument`
  /// if there is no such dimension, `step` is 0, or the bounds are outside the shape or in the
  /// wrong order.
  expected<handle> slice(size_t dimension, int64_t start, int64_t stop, int64_t step = 1) const;
  /// The block of shape `size` whose first element has the indices `first`. Fails with
  /// `errc::invalid_argument` unless both have one entry for each dimension and the block lies
  /// inside the shape.
  expected<handle> block(const dims& first, const dims& size) const;
  /// The same elements with the dimensions `first` and `second` swapped. Fails with
  /// `errc::invalid_argument` if there is no such dimension.
  expected<handle> transpose(size_t first, size_t second) const;

private:
  handle(std::shared_ptr<const buffer_descriptor> buffer, shardwire::geometry layout)
      : buffer_(std::move(buffer)), geometry_(std::move(layout)) {}

  std::shared_ptr<const buffer_descriptor> buffer_;
  shardwire::geometry geometry_;
};

} // namespace shardwire
