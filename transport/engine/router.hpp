#pragma once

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
