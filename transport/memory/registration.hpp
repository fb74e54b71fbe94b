#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "shardwire/tensor/core/view.hpp"
#include "shardwire/transport/buffers/descriptor.hpp"

namespace shardwire {

class shareable_segment;

struct address_range {
  std::byte* begin = nullptr;
  std::byte* end = nullptr;

  int64_t size() const { return end - begin; }
  bool empty() const { return begin >= end; }

  address_range within(address_range other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }

  auto operator<=>(const address_range&) const = default; // NOLINT(modernize-use-nullptr)
};

/// The hull of a view that `check_readable` accepts.
address_range range_of(const view& tensor);

/// Memory to register.
struct memory_range : address_range {
  shardwire::device device;
  std::weak_ptr<shareable_segment> shareable; ///< Set if peers can map it.
};

/// One back end's hold on a range, which ends with this object, on any thread.
struct registration {
  virtual ~registration() = default;

  uint64_t remote_base = 0;         ///< What peers call the range's first byte.
  std::vector<uint64_t> keys;       ///< What peers need, one per rail.
  std::vector<uint32_t> local_keys; ///< What this process needs, one per rail.
  bool writable = true;
};

/// One of the driver's allocations.
struct gpu_block {
  address_range range;
  uint64_t id = 0; ///< Names its pages; 0 if the driver cannot.
};

/// A range and, for each of the engine's back ends in order, its registration or why it has none.
struct region {
  memory_range range;
  std::vector<expected<std::unique_ptr<registration>>> registrations;
  /// Whether a back end, such as a NIC's, keeps reaching the pages that were there at first.
  bool holds_pages = false;
  int64_t number = 0;                ///< Counts a map's regions in the order of their making.
  std::vector<gpu_block> gpu_blocks; ///< As they were then.

  /// The first back end's failure, if any. One that takes no GPU memory has not failed.
  expected<void> complete() const;
};

/// An address at which the region of that number, and so every older one, holds a former page.
struct replaced_page {
  std::byte* address = nullptr;
  int64_t region = 0;
};

/// A range that is held registered, and its memory alive.
struct pin {
  struct part {
    address_range range;
    std::shared_ptr<const region> home;
  };

  std::shared_ptr<void> owner; // First, so that it is released after the registrations.
  address_range range;
  std::vector<part> parts; ///< In order; they cover the range.

  /// A pin proves that its pages have stayed mapped, until this is called. It may be empty, and
  /// any thread may call it, more than once.
  std::function<void()> end_hold;

  /// Why one back end cannot use this memory, if it cannot.
  expected<void> usable_by(size_t backend, access_rights rights) const;

  bool holds_pages() const;

  /// The range as peers of one back end address it.
  std::vector<extent> extents(size_t backend) const;
};

using pin_list = std::vector<std::shared_ptr<const pin>>;

} // namespace shardwire
