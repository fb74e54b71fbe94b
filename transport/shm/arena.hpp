#pragma once

#include <map>
#include <set>

#include "shardwire/transport/shm/shareable_segment.hpp"

namespace shardwire {

/// A segment that many tensors share, so that each costs no descriptor and no registration.
/// Thread-safe.
class arena : public std::enable_shared_from_this<arena> {
public:
  explicit arena(std::shared_ptr<shareable_segment> segment);

  /// The size to take for so many bytes, which keeps every tensor on a cache line.
  static size_t rounded(size_t bytes);

  size_t size() const { return segment_->size(); }
  bool has_room(size_t size);
  size_t used_bytes();
  /// What has been used and is free again, and so takes memory for nothing.
  size_t idle_bytes();

  /// Gives the pages of its gaps back to the system, now and as more is freed. Nothing is taken
  /// from it again, since a NIC's registration would still have the old pages.
  void retire();
  bool is_retired();

  /// From the smallest gap that fits, or null. The memory keeps the arena alive. Unless
  /// `is_private`, it is never reused after a fork, since the child may still have the tensor.
  std::shared_ptr<void> take(size_t size, bool is_private = false);

private:
  void give_back(size_t offset, size_t size);
  void discard_pages(size_t offset, size_t size) const;
  void add_gap(size_t offset, size_t size);
  void remove_gap(size_t offset, size_t size);

  std::shared_ptr<shareable_segment> segment_;
  std::mutex mutex_;
  std::map<size_t, size_t> by_offset_;
  std::set<std::pair<size_t, size_t>> by_size_;
  size_t free_bytes_ = 0;
  size_t touched_bytes_ = 0;
  bool is_retired_ = false;
};

} // namespace shardwire
