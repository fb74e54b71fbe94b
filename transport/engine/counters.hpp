#pragma once

/// What one transfer moved, and what a runtime has done since it started. These are plain values,
/// which do not change after they are returned.

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace shardwire {

/// What an operation moved. Only the bytes of tensors count, and not headers or checks.
struct transfer_report {
  /// The bytes that the caller asked for.
  int64_t useful_bytes = 0;
  /// The bytes that back ends moved for it, including those that were moved again in a retry.
  int64_t wire_bytes = 0;
  /// How many copies, RDMA requests or TCP frames it took.
  int64_t requests = 0;
  /// `wire_bytes` by back end, such as "shm" or "tcp".
  std::map<std::string, int64_t> bytes_by_transport;

  /// Adds the figures of `other` to these.
  void add(const transfer_report& other) {
    useful_bytes += other.useful_bytes;
    wire_bytes += other.wire_bytes;
    requests += other.requests;
    for (const auto& [transport, bytes] : other.bytes_by_transport)
      bytes_by_transport[transport] += bytes;
  }

  /// Internal.
  static void fields(auto& self, auto& visit) {
    visit(self.useful_bytes, self.wire_bytes, self.requests, self.bytes_by_transport);
  }
};

/// How GPU memory has moved. The routes are "copy" within a runtime, "ipc" between processes of one
/// host, "rdma", and "staging" through host memory.
struct gpu_counters {
  /// The bytes of this runtime's successful transfers so far, by route. Staged bytes count once for
  /// each side that staged them.
  std::map<std::string, int64_t> bytes_by_route;
  /// How often GPU memory has been registered with a NIC, by method: "dma-buf" or "peermem".
  std::map<std::string, int64_t> registrations_by_route;
  /// For each route or method that was passed over, the latest reason.
  std::map<std::string, std::string> why_not;
  /// The bytes of pinned host memory that are allocated for staging now.
  int64_t staging_bytes = 0;
};

/// The figures of one runtime, from `runtime_ref::statistics`. Those that say "now" describe the
/// present, and the others are totals since it started.
struct counters {
  /// How many ranges of memory have been registered. If this keeps rising, tensors are being
  /// registered one by one.
  int64_t registrations = 0;
  /// How often the scanner has been asked for its segments.
  int64_t scans = 0;
  /// How many idle registrations were ended to make room, or by `release_idle_registrations`.
  int64_t evictions = 0;
  /// The bytes that are registered now.
  int64_t registered_bytes = 0;
  /// The part of `registered_bytes` that no buffer or operation uses now.
  int64_t idle_registered_bytes = 0;
  /// How many buffers are open now.
  int64_t buffers = 0;
  /// How many dropped buffers are kept alive now because a peer might still touch their memory.
  int64_t quarantined_buffers = 0;
  /// How often this runtime has opened a back end's channel to a peer.
  int64_t connections = 0;
  /// How often a transfer was started again because its channel broke.
  int64_t retries = 0;
  /// How often an RDMA port failed while others remained.
  int64_t rail_failovers = 0;
  /// How often the traffic to a peer left a back end that had worked for the next one.
  int64_t transport_failovers = 0;
  /// The bytes that this runtime's own reads and writes moved, by back end. What peers read from it
  /// or wrote to it does not count.
  std::map<std::string, int64_t> bytes_by_transport;
  /// The part of those bytes that RDMA moved, by NIC and port, such as "mlx5_0:1".
  std::map<std::string, int64_t> bytes_by_rail;
  /// How many transfers failed, apart from those that were cancelled.
  int64_t failed_transfers = 0;
  /// The figures for GPU memory.
  gpu_counters gpu;
  /// How many transfers took TCP although this host has an RDMA device.
  int64_t tcp_fallbacks = 0;
  /// Why the latest of those transfers could not use RDMA. Empty if there was none.
  std::string tcp_fallback_cause;
};

/// One range of memory that a runtime has registered.
struct registered_range {
  /// The address of its first byte in this process.
  uint64_t address = 0;
  /// Its size.
  int64_t bytes = 0;
  /// Whether it is shareable memory, which peers on this host can map.
  bool shareable = false;
  /// How many buffers, batches and operations use it. With 0 it is idle.
  int64_t users = 0;
  /// The keys of each back end that has registered it. For RDMA there is one for each port.
  std::map<std::string, std::vector<uint64_t>> keys;
};

} // namespace shardwire
