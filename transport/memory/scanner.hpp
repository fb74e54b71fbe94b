#pragma once

/// Shardwire links no framework, so a scanner is how it learns about a framework's allocator. With
/// one, all tensors in a segment share one registration. Derive from `segment_scanner`, and pass an
/// instance to `runtime_ref::set_scanner`. The page "Transports and memory" says when a
/// registration is reused.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "shardwire/tensor/core/view.hpp"

namespace shardwire {

/// One contiguous range of mapped memory from which an allocator hands out tensors.
struct segment {
  /// Its first byte.
  std::byte* address = nullptr;
  /// Its size in bytes. A segment of size 0 is ignored.
  size_t size = 0;
  /// Where the memory is. The default is the host.
  shardwire::device device;
  /// Whether parts of it may be unmapped, or added, while tensors live in other parts. If not, one
  /// live tensor is taken to keep all of it mapped.
  bool expandable = false;
  /// Identifies the physical pages behind it, or is 0 if that is unknown. Where two scans give one
  /// address the same value, the pages there must be the same. So the value may stay as a segment
  /// grows, shrinks or splits, and must change when an address is mapped a second time.
  uint64_t backing = 0;
  /// The unit, in bytes, in which an expandable segment is unmapped, counted from `address`. 0
  /// means a page.
  size_t granule = 0;
};

/// Tells Shardwire about an allocator's segments. A runtime calls it from one thread at a time,
/// which is kept for scans. So its methods may block, and tensors that need no scan are served
/// meanwhile. They must not wait for an operation of Shardwire's.
class segment_scanner {
public:
  virtual ~segment_scanner() = default;

  /// Returns every segment that the allocator has now, in any order. If it fails, throws or gives
  /// segments that overlap, the tensors at hand are registered one by one, and the log says so.
  virtual expected<std::vector<segment>> scan() = 0;

  /// A number that rises after the allocator has unmapped or freed any segment or part of one, and
  /// before it maps those addresses again. While it stays the same, Shardwire reuses registrations
  /// without a scan. The default gives nothing, for an allocator that keeps no such count.
  virtual std::optional<uint64_t> release_count() { return std::nullopt; }
};

} // namespace shardwire
