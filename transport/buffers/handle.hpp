#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "shardwire/transport/buffers/descriptor.hpp"

namespace shardwire {

/// Names a tensor in some process's memory. It is a plain value: copy it, slice it without asking
/// the owner, and send it in a message or as bytes. It does not keep the buffer alive.
class handle {
public:
  /// Refers to nothing; every operation on it fails.
  handle();

  /// Refuses a geometry that reaches outside the buffer.
  static expected<handle> make(std::shared_ptr<const buffer_descriptor> buffer,
                               shardwire::geometry layout);

  static expected<handle> from_bytes(std::string_view bytes);
  std::string to_bytes() const;

  explicit operator bool() const { return buffer_->generation != 0; }
  const buffer_descriptor& descriptor() const { return *buffer_; }
  const peer_id& owner() const { return buffer_->owner; }

  /// Relative to the buffer's lowest address.
  const shardwire::geometry& geometry() const { return geometry_; }

  /// The same buffer in another geometry.
  expected<handle> with(shardwire::geometry other) const { return make(buffer_, std::move(other)); }

  expected<handle> slice(size_t dimension, int64_t start, int64_t stop, int64_t step = 1) const;
  expected<handle> block(const dims& first, const dims& size) const;
  expected<handle> transpose(size_t first, size_t second) const;

private:
  handle(std::shared_ptr<const buffer_descriptor> buffer, shardwire::geometry layout)
      : buffer_(std::move(buffer)), geometry_(std::move(layout)) {}

  std::shared_ptr<const buffer_descriptor> buffer_;
  shardwire::geometry geometry_;
};

} // namespace shardwire
