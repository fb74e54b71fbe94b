#pragma once

/// If RDMA cannot be used between two hosts, tensors take TCP, which works but is much slower. On a
/// host that has an RDMA device, Shardwire reports this in three ways:
///
/// - The process logs one warning for each cause, which begins `RDMA IS NOT IN USE`.
/// - Its statistics have `tcp_fallbacks` and `tcp_fallback_cause`. `shardwire top` shows the cause,
///   and the Prometheus metrics have `shardwire_tcp_fallbacks_total`.
/// - `shardwire doctor` gives the cause if it lies on this host, and `shardwire doctor --peer` if
///   it lies between two hosts.
///
/// With the setting `tcp_fallback=false`, a transfer to another host or network namespace fails
/// with `errc::unavailable` and the same cause, instead of taking TCP.

#include <mutex>

#include "shardwire/transport/backend.hpp"

namespace shardwire {

/// Watches the transfers that take TCP on a host with an RDMA device, since they would otherwise
/// show only as a slow job. `why_no_rdma` is what an RDMA back end said of a transfer, or empty if
/// none was tried. Thread-safe.
class tcp_fallback {
public:
  explicit tcp_fallback(const backend_context& context) : context_(context) {}

  /// Before any transfer: this host has an RDMA device, but no back end for it has started.
  void note_unusable_device(std::string cause) { unusable_device_ = std::move(cause); }

  /// Fails if the setting `tcp_fallback` forbids TCP to that peer.
  expected<void> check(const peer_id& peer, const std::string& why_no_rdma) const;

  /// Counts a transfer, and warns of each cause once.
  void note_transfer(const peer_id& peer, const std::string& why_no_rdma);

  void add_counters(counters& figures) const;

private:
  backend_context context_;
  std::string unusable_device_;
  mutable std::mutex mutex_;
  int64_t transfers_ = 0;
  std::string last_cause_;
};

} // namespace shardwire
