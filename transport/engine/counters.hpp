#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace shardwire {

/// What an operation moved. Bytes are tensor bytes; headers and generation checks do not count.
struct transfer_report {
  int64_t useful_bytes = 0; ///< What the caller asked for.
  int64_t wire_bytes = 0;   ///< What back ends moved for it, retries included.
  int64_t requests = 0;     ///< Copies, work requests or frames.
  std::map<std::string, int64_t> bytes_by_transport;

  void add(const transfer_report& other) {
    useful_bytes += other.useful_bytes;
    wire_bytes += other.wire_bytes;
    requests += other.requests;
    for (const auto& [transport, bytes] : other.bytes_by_transport)
      bytes_by_transport[transport] += bytes;
  }

  static void fields(auto& self, auto& visit) {
    visit(self.useful_bytes, self.wire_bytes, self.requests, self.bytes_by_transport);
  }
};

/// The routes are "copy" (within a runtime), "ipc", "rdma" (by "dma-buf" or "peermem") and
/// "staging".
struct gpu_counters {
  /// Total, of this engine's transfers that succeeded. Staging counts for each end that needed it.
  std::map<std::string, int64_t> bytes_by_route;
  std::map<std::string, int64_t> registrations_by_route; ///< Total, with NICs.
  std::map<std::string, std::string> why_not;            ///< The last reason to pass a route over.
  int64_t staging_bytes = 0;                             ///< Now: pinned host memory.
};

/// One engine's figures: totals since it started, or what it holds now.
struct counters {
  int64_t registrations = 0;         ///< Total.
  int64_t scans = 0;                 ///< Total.
  int64_t evictions = 0;             ///< Total.
  int64_t registered_bytes = 0;      ///< Now.
  int64_t idle_registered_bytes = 0; ///< Now: the part with no live buffer or operation in it.
  int64_t buffers = 0;               ///< Now.
  int64_t quarantined_buffers = 0;   ///< Now: dropped, but a peer might still touch the memory.
  int64_t connections = 0;           ///< Total of channels opened to peers.
  int64_t retries = 0;               ///< Total.
  int64_t rail_failovers = 0;        ///< Total of rails that failed while others remained.
  int64_t transport_failovers = 0;   ///< Total of times that a peer's traffic left a back end.
  std::map<std::string, int64_t> bytes_by_transport; ///< Total, moved by this engine's operations.
  std::map<std::string, int64_t> bytes_by_rail;      ///< The part that RDMA moved, by NIC and port.
  int64_t failed_transfers = 0;                      ///< Total, without those that were cancelled.
  gpu_counters gpu;
  /// Total of times that a transfer was sent to TCP although this host has an RDMA device.
  int64_t tcp_fallbacks = 0;
  std::string tcp_fallback_cause; ///< Of the last of them.
};

/// One entry of the map from segments to registrations.
struct registered_range {
  uint64_t address = 0;
  int64_t bytes = 0;
  bool shareable = false;
  int64_t users = 0;                                 ///< Live buffers and operations in it.
  std::map<std::string, std::vector<uint64_t>> keys; ///< By back end, one for each rail.
};

} // namespace shardwire
