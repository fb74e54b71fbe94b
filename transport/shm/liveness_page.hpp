#pragma once

#include "shardwire/transport/shm/shareable_segment.hpp"

namespace shardwire {

/// A robust mutex in a page of its own, which the thread that makes this holds. The kernel clears
/// its owner when that thread dies, so peers can see with no system call that it lives.
/// The same thread must destroy it.
class liveness_page {
public:
  liveness_page();
  liveness_page(const liveness_page&) = delete;
  ~liveness_page();

  /// Null where this system has no such sign.
  const std::shared_ptr<shareable_segment>& page() const { return page_; }

  /// Of a mapping of that page. False proves nothing.
  static bool is_shown(std::byte* page);

private:
  std::shared_ptr<shareable_segment> page_;
};

} // namespace shardwire
