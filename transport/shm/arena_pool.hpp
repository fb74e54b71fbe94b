#pragma once

#include <map>

#include "shardwire/transport/shm/arena.hpp"

namespace shardwire {

/// Shareable memory that is filled again and again. Its segments outlive what was in them, so that
/// their pages, peers' mappings of them and their registrations all serve the next use.
class arena_pool {
public:
  /// Once the pages of all segments would pass `most_bytes`, the emptiest give their free pages
  /// back.
  arena_pool(int64_t segment_bytes, int64_t most_bytes)
      : segment_bytes_(segment_bytes), most_bytes_(most_bytes) {}

  /// For one thread at a time, though any may let go of the result.
  expected<std::shared_ptr<void>> take(int64_t bytes);

private:
  void shed_idle_pages();

  int64_t segment_bytes_;
  int64_t most_bytes_;
  /// The key says whether it is for small tensors. Those that stay long would otherwise keep the
  /// segments of large ones alive.
  std::multimap<bool, std::shared_ptr<arena>> arenas_;
};

} // namespace shardwire
