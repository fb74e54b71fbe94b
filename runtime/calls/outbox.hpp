#pragma once

#include <span>
#include <unordered_map>

#include "shardwire/runtime/calls/frames.hpp"
#include "shardwire/transport/net/gateway.hpp"

namespace shardwire::calls {

/// A process's calls to others. It lives on the loop.
///
/// It keeps a call that went through the tree until the callee has confirmed it, and sends it again
/// directly if that takes too long or any connection is lost. So no inner node is needed.
class outbox : public std::enable_shared_from_this<outbox> {
public:
  using answer_handler = std::function<void(size_t callee, answer)>;

  outbox(event_loop& loop, gateway& door, const settings& options)
      : loop_(loop), door_(door), options_(options) {}

  /// `answered` runs once for each callee, at once for one whose queue is full.
  void send(std::span<const peer_id> callees, std::string letter, const answer_handler& answered);

  /// Passes another process's call on, if that can be done without waiting long.
  void forward(std::span<const stop> stops, const std::string& letter);

  void close(const error& reason);

private:
  using moment = std::chrono::steady_clock::time_point;

  struct parcel {
    std::shared_ptr<const answer_handler> answered;
    size_t callee = 0;
    int64_t cost = 0;
  };

  struct unconfirmed_call {
    std::shared_ptr<const std::string> letter;
    moment due;
  };

  struct line {
    peer_id peer;
    peer_id reached; ///< Who answered the dial, and at which one address.
    std::shared_ptr<control_connection> link;
    uint64_t session = 0;
    std::vector<std::string> unsent;
    uint64_t last_number = 0;
    std::map<uint64_t, parcel> open;
    std::map<uint64_t, unconfirmed_call> unconfirmed;
    int64_t open_bytes = 0;
    int silent_ticks = 0;
  };

  /// A line whose connection was lost. Its calls fail once a new dial has shown whether the peer
  /// has ended or was only cut off.
  struct lost_line {
    line ended;
    error reason;
    int dials = 0;
    timer deadline;
    timer pause;
  };

  line& line_to(const peer_id& peer);
  void connect(uint64_t key, expected<connection> dialled);
  void transmit(line& to, std::string frame);
  bool hear(uint64_t key, const control_message& message);
  line remove_line(uint64_t key);
  static void fail_calls(const line& ended, error reason);
  void drop(uint64_t key, error reason);
  void lose(uint64_t key, const error& reason);
  void probe(uint64_t session);
  void conclude(uint64_t session, bool is_peer_gone);
  void resend(moment due_by);
  void watch();
  void tick();

  event_loop& loop_;
  gateway& door_;
  settings options_;
  std::unordered_map<uint64_t, line> lines_;
  std::unordered_map<uint64_t, lost_line> lost_; ///< By session.
  std::optional<timer> ticker_;
  std::optional<timer> resender_;
  std::optional<error> closed_;
};

} // namespace shardwire::calls
