#pragma once

/// A back end is one way to move bytes between two processes. For each peer, a transfer takes the
/// first back end in this table that works. Shardwire finds out by trying, for example by mapping
/// the peer's memory or reading a word over RDMA. Host names decide nothing.
///
/// | Back end | Used for | Needs |
/// |---|---|---|
/// | `local` | Copies within one runtime | |
/// | `shm` | Processes of one host | The same user and network namespace |
/// | `libfabric` | AWS EFA and HPE Slingshot | `libfabric.so.1` with the NIC's provider |
/// | `verbs` | InfiniBand and RoCE | `libibverbs1`, `ibverbs-providers`, enough `ulimit -l` |
/// | `tcp` | Anything else | |
///
/// The setting `transport` narrows the choice, and `locate` reports it with the reasons.
///
/// `shm` maps shareable memory and copies it directly. It has the kernel copy ordinary memory
/// (`process_vm_readv`), which is slower, and which Yama, seccomp or separate pid namespaces can
/// forbid. Such memory then takes the next back end.
///
/// ### When the owner has to be running
///
/// Most transfers need no help from the process that owns the buffer, so they go on while it is
/// stopped. The owner's event loop, a background thread, is needed in these cases:
///
/// - On `shm`: to connect, for the first use of a segment, and for the first write to a buffer.
/// - On `verbs`: to connect, and for the first write to a buffer.
/// - On `libfabric`: for the first use of each buffer, and with some providers always.
/// - On `tcp`: always.
/// - On every back end: for notifications and atomics.
///
/// ### Retries
///
/// When a connection breaks, Shardwire connects again and restarts the transfers that were on it.
/// That also tells a dead peer from a restarted one. After three failures of its own, a transfer
/// moves to the next back end. Before a write or an atomic follows a broken write, the owner closes
/// the old connection, so that late bytes cannot overwrite new ones. An atomic is never retried.
///
/// ### File descriptors
///
/// A back end has its own connection for each direction in which transfers are started, beside the
/// one that carries messages. So a TCP peer that is read costs two descriptors, and three if it
/// reads too. Many small reads, or large ones, may add a few spare connections. A runtime raises
/// the process's soft limit on descriptors to the hard limit when it starts.

#include <atomic>
#include <deque>
#include <optional>
#include <unordered_map>

#include "shardwire/transport/engine/service.hpp"
#include "shardwire/transport/engine/shortcut.hpp"

namespace shardwire {

/// The channels to each peer, opened on demand and forgotten when they end. Lives on the loop.
class router {
public:
  router(const backend_context& context, link_table& links, backend_list backends)
      : context_(context), links_(links), backends_(std::move(backends)) {}

  /// `done` gets a channel that is open at that moment, and must use it at once.
  void with_channel(const peer_id& peer, size_t backend, callback<std::shared_ptr<channel>> done);

  /// Whether a broken channel may still deliver writes, which could overtake a new one.
  bool needs_fence(const peer_id& peer) const;

  /// Has the peer close the other end of those channels.
  void fence(const peer_id& peer, callback<void> done);

  /// Notes a session of the peer's that may still write, such as that of an abandoned loan.
  void note_unfenced(uint64_t incarnation, uint64_t session);

  /// Sends a request over the peer's link, which it dials if need be.
  void call(const peer_id& peer, service_call request);

  /// The size of the slots that the peer lends, or 0 until it has been asked.
  int64_t& slot_size_at(uint64_t incarnation) { return state_of(incarnation).slot_size; }

  /// Closes the peer's channels.
  void release(uint64_t incarnation);

  void close(const error& reason);

  /// Counts and logs that a peer's traffic leaves a back end that had worked.
  void note_failover(const peer_id& peer, size_t backend, const error& cause);

  int64_t failovers() const { return failovers_; }
  int64_t connections_made() const { return connections_; }

  shortcut_table shortcuts; ///< Thread-safe.

private:
  struct slot {
    std::shared_ptr<channel> open;
    std::optional<error> unavailable;
    bool connecting = false;
    std::chrono::steady_clock::time_point next_probe;
    std::chrono::seconds probe_interval{};
    std::vector<callback<std::shared_ptr<channel>>> waiting;
  };

  struct peer_state {
    std::vector<slot> slots;
    std::vector<uint64_t> unfenced;
    int64_t slot_size = 0;
  };

  peer_state& state_of(uint64_t incarnation);
  /// With no channel left, a peer's back ends are probed anew next time.
  void forget_if_unused(uint64_t incarnation);
  void connect(const peer_id& peer, size_t backend);
  void connected(const peer_id& peer, size_t backend,
                 const expected<std::shared_ptr<channel>>& made);

  backend_context context_;
  link_table& links_;
  backend_list backends_;
  std::unordered_map<uint64_t, peer_state> peers_;
  /// The latest channels to end, by peer and back end. Bounded, since dead peers never return.
  std::deque<std::pair<uint64_t, size_t>> lost_;
  std::atomic<int64_t> failovers_ = 0;
  std::optional<error> closed_;
  std::atomic<int64_t> connections_ = 0;
};

} // namespace shardwire
