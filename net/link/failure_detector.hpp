#pragma once

#include <atomic>

#include "shardwire/base/async/tasks.hpp"
#include "shardwire/net/auth/gateway.hpp"

namespace shardwire {

/// Notices that a peer is frozen. It lives on the loop, except where it says otherwise.
///
/// It pings only while something waits for the peer, so idle links cost no CPU, and any frame
/// counts as an answer. It measures silence in ticks of its own timer and not by the clock, so a
/// peer does not seem frozen because this process was stopped. A frozen peer is not a dead one: it
/// may wake again.
class failure_detector : public std::enable_shared_from_this<failure_detector> {
public:
  failure_detector(std::shared_ptr<event_loop> loop, duration frozen_after)
      : loop_(std::move(loop)), frozen_after_(frozen_after) {}

  /// `frozen` runs after each `frozen_after` of silence, until `stop`.
  void start(task ping, std::function<void(const error&)> frozen);
  void stop();

  void note_answer() { silent_ticks_ = 0; }

  /// From any thread. The peer is watched for as long as the result lives.
  std::shared_ptr<void> watch();

private:
  void wait_for_tick();
  void tick();

  std::shared_ptr<event_loop> loop_;
  duration frozen_after_;
  task ping_;
  std::function<void(const error&)> frozen_;
  std::atomic<int64_t> watchers_ = 0;
  std::atomic<bool> is_ticking_ = false;
  int silent_ticks_ = 0;
  timer ticker_;
};

/// The purpose of a connection that only shows whether its acceptor still runs.
inline const std::string probe_purpose = "$probe";

/// On the loop, after a connection was lost: whether a new dial proves that the peer has ended.
future<bool> prove_death(gateway& connections, peer_id peer);

} // namespace shardwire
