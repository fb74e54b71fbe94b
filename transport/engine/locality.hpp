#pragma once

/// How near a peer is, as `runtime_ref::locate` reports it. The answer comes from opening the
/// channel that a transfer would use, and not from comparing host names. These are plain values.

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace shardwire {

/// How near a peer is, from the nearest to the farthest.
enum class reach : uint8_t {
  /// The peer is this runtime, or another one in this process.
  same_process,
  /// The peer is on this host, and its shareable memory has been mapped. Its ordinary memory may
  /// still be out of reach, as under Yama or in another pid namespace. That memory then takes the
  /// next back end, and `locality::reason` says so.
  direct,
  /// Bytes go through RDMA, TCP or another back end that maps no memory, even if the peer is on
  /// this host.
  network,
};

/// "same process", "direct access" or "network".
std::string_view to_string(reach how);

/// How bytes move to and from one peer.
struct locality {
  /// How near the peer is.
  reach kind = reach::network;
  /// The name of the back end, such as "shm", "verbs" or "tcp".
  std::string transport;
  /// What was found, for a person to read. For `reach::network` it also says why each faster back
  /// end was passed over.
  std::string reason;
  /// The most bytes in one copy, RDMA request or TCP frame.
  int64_t chunk_bytes = 0;
  /// How many copy threads, RDMA ports, or TCP frames in flight a transfer gets.
  int32_t parallelism = 0;

  /// Internal.
  static void fields(auto& self, auto& visit) {
    visit(self.kind, self.transport, self.reason, self.chunk_bytes, self.parallelism);
  }
};

/// How near each of several peers is.
struct group_locality {
  /// One entry for each peer, in the order in which they were given.
  std::vector<locality> peers;

  /// Whether every peer is `reach::same_process` or `reach::direct`. True if there are no peers.
  bool all_direct() const {
    return std::all_of(peers.begin(), peers.end(),
                       [](const auto& one) { return one.kind != reach::network; });
  }

  /// Internal.
  static void fields(auto& self, auto& visit) { visit(self.peers); }
};

} // namespace shardwire
