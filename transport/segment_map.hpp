#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "shardwire/transport/backend.hpp"
#include "shardwire/transport/counters.hpp"

namespace shardwire {

/// The map from segments of memory to their registrations. Thread-safe.
///
/// A registration holds pages, not addresses, so it is reused only where the memory is known to
/// be the same: in a shareable segment that still lives, or under a pin that is still held.
class segment_map : public std::enable_shared_from_this<segment_map> {
public:
  explicit segment_map(backend_list backends) : backends_(std::move(backends)) {}

  /// Pins a view that `check_source` accepts, if that needs no registration. Never blocks for long.
  std::shared_ptr<const pin> find(const view& tensor);

  /// Pins it, and registers what is missing.
  std::shared_ptr<const pin> acquire(const view& tensor);

  std::vector<std::shared_ptr<const pin>> acquire_all(const std::vector<view>& tensors);

  void add_counters(counters& figures) const;

private:
  std::shared_ptr<const region> register_range(const memory_range& range);
  std::shared_ptr<const pin> track(pin held);

  backend_list backends_;
  std::mutex registering_; // Held throughout, so that no segment is registered twice.
  std::mutex mutex_;
  std::unordered_map<uint64_t, std::shared_ptr<const region>> by_segment_;
  std::multimap<const std::byte*, const pin*> loose_pins_;
  std::atomic<int64_t> registrations_ = 0;
  std::atomic<int64_t> registered_bytes_ = 0;
};

} // namespace shardwire
