#pragma once

#include <deque>

#include "shardwire/runtime/calls/rpc_endpoint.hpp"
#include "shardwire/runtime/keeper/protocol.hpp"

namespace shardwire {

/// The last MiB that a host's ranks wrote, for whoever follows it. It lives on the loop.
class output_log {
public:
  explicit output_log(event_loop& loop) : loop_(loop) {}

  void add(rank_line line);

  /// Answers with the lines from a number on, once there are any. -1 begins with the next line.
  void follow(const rpc_endpoint::call& asked);
  void forget(uint64_t caller);

  /// The owner misses no line: ranks wait for it, as they would for a terminal. 0 is nobody.
  void set_owner(uint64_t caller);

  /// Runs a task as soon as more may be added.
  void when_room(task work);

  /// Whether every follower has asked for what comes after the last line.
  bool is_delivered() const { return waiting_.size() == followers_.size() && !sender_; }

private:
  /// A caller, and one of its followers. A launcher's own is 0.
  using follower = std::pair<uint64_t, uint64_t>;

  int64_t end() const { return first_ + std::ssize(lines_); }
  void send();
  void trim();

  event_loop& loop_;
  std::deque<rank_line> lines_;
  int64_t first_ = 0;
  int64_t bytes_ = 0;
  uint64_t owner_ = 0;
  std::map<follower, int64_t> followers_; ///< The next line that each wants.
  std::map<follower, rpc_endpoint::call> waiting_;
  std::vector<task> paused_;
  std::optional<timer> sender_;
};

} // namespace shardwire
