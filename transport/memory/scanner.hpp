#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "shardwire/tensor/core/view.hpp"

namespace shardwire {

/// A stretch of mapped memory from which an allocator hands out tensors.
struct segment {
  std::byte* address = nullptr;
  size_t size = 0;
  shardwire::device device;
  /// Whether parts of it may be unmapped, or added, while tensors live in other parts.
  bool expandable = false;
  /// Names the pages behind it; 0 if unknown. Where two scans give one address the same value, the
  /// pages there must be the same. So it may stay as a segment grows, shrinks or splits, and must
  /// change when an address is mapped a second time.
  uint64_t backing = 0;
  /// The unit in which an expandable segment is unmapped, counted from `address`. 0 is a page.
  size_t granule = 0;
};

/// Tells Shardwire about an allocator's segments, so that all tensors in one share a registration.
/// It is called by one thread at a time, never an actor's that others wait for, and may block.
class segment_scanner {
public:
  virtual ~segment_scanner() = default;

  virtual expected<std::vector<segment>> scan() = 0;

  /// A number that rises after the allocator has unmapped or freed anything, and before it maps
  /// those addresses again. While it stands still, no backing is in doubt.
  virtual std::optional<uint64_t> release_count() { return std::nullopt; }
};

} // namespace shardwire
