#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace shardwire {

/// From the nearest to the farthest.
enum class reach : uint8_t {
  same_process,
  direct, ///< Its memory has really been mapped.
  network,
};

std::string_view to_string(reach how);

/// How near a peer is, as found by trying, and how the engine therefore moves bytes to and from it.
struct locality {
  reach kind = reach::network;
  std::string transport;
  std::string reason;
  int64_t chunk_bytes = 0; ///< Of one copy, work request or frame.
  int32_t parallelism = 0; ///< Threads, rails, or frames in flight.

  static void fields(auto& self, auto& visit) {
    visit(self.kind, self.transport, self.reason, self.chunk_bytes, self.parallelism);
  }
};

struct group_locality {
  std::vector<locality> peers; ///< In the order asked for.

  /// Whether the whole group is within direct access.
  bool all_direct() const {
    return std::all_of(peers.begin(), peers.end(),
                       [](const auto& one) { return one.kind != reach::network; });
  }

  static void fields(auto& self, auto& visit) { visit(self.peers); }
};

} // namespace shardwire
