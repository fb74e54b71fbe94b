#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "shardwire/tensor/view.hpp"
#include "shardwire/transport/descriptor.hpp"

namespace shardwire {

class shareable_segment;

/// Memory to register.
struct memory_range {
  std::byte* base = nullptr;
  size_t size = 0;
  shardwire::device device;
  std::weak_ptr<shareable_segment> shareable; ///< Set if peers can map it.

  std::byte* end() const { return base + size; }
};

/// One back end's hold on a range, which ends with this object, on any thread.
struct registration {
  virtual ~registration() = default;

  uint64_t remote_base = 0;         ///< What peers call the range's first byte.
  std::vector<uint64_t> keys;       ///< What peers need, one per rail.
  std::vector<uint32_t> local_keys; ///< What this process needs, one per rail.
  bool writable = true;
};

/// A range and, for each of the engine's back ends in order, its registration or why it has none.
struct region {
  memory_range range;
  std::vector<expected<std::unique_ptr<registration>>> registrations;
};

/// A range that is held registered, and its memory alive.
struct pin {
  std::shared_ptr<void> owner; // First, so that it is released after the registrations.
  std::byte* begin = nullptr;
  std::byte* end = nullptr;
  std::vector<std::shared_ptr<const region>> regions; ///< In order; they cover the range.

  /// Why one back end cannot use this memory, if it cannot.
  expected<void> usable_by(size_t backend, access_rights rights) const;

  /// The range as peers of one back end address it.
  std::vector<extent> extents(size_t backend) const;
};

} // namespace shardwire
