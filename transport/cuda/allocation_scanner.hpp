#pragma once

#include <map>

#include "shardwire/transport/memory/segment_scan.hpp"

namespace shardwire::cuda {

/// Asks the driver for the allocations behind tensors that no other scanner knows. Not thread-safe.
class allocation_scanner {
public:
  /// It also has the allocations of earlier looks. Those are checked when no tensor is given, and
  /// otherwise only now and then, so some may have been freed, but none that these tensors lie in.
  std::shared_ptr<const segment_scan> look_at(std::span<const view> tensors);

private:
  void add(address_range range);

  std::map<std::byte*, segment> known_;
  size_t looks_since_check_ = 0;
};

/// A `segment::backing` for a range that is exactly one of the driver's allocations, or else 0.
uint64_t backing_of(address_range range);

} // namespace shardwire::cuda
