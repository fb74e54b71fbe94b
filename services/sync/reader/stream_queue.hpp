#pragma once

#include <deque>
#include <mutex>

#include "shardwire/services/sync/weight_stream.hpp"

namespace shardwire::sync {

/// The tensors that a stream has fetched and its consumer has not taken. Taking one that is there
/// costs no message to the actor. Thread-safe.
class stream_queue {
public:
  using taker = promise<std::optional<streamed_tensor>>;

  explicit stream_queue(int64_t capacity) : capacity_(capacity) {}

  int64_t capacity() const { return capacity_; }

  /// What a tensor takes of the capacity. Its description counts too, which bounds their number.
  static int64_t cost_of(int64_t bytes) { return bytes + 256; }

  /// Gives `next` its result, now or later. True if the actor must be woken, since it has room now.
  bool take(taker next);

  /// Whether a batch of that cost may be fetched. One above the capacity must have been asked for.
  bool has_room_for(int64_t cost);

  void add(std::vector<streamed_tensor> batch, bool is_last, const pull_report& so_far);

  /// Drops the tensors. It does nothing once the last one has been taken.
  void fail(const error& reason);

  pull_report report() const;

private:
  bool fits(int64_t cost) const;
  /// Unlocks, since a result's callbacks may call this queue.
  void serve(std::unique_lock<std::mutex>& lock);

  const int64_t capacity_;
  mutable std::mutex mutex_;
  std::deque<streamed_tensor> ready_;
  std::deque<taker> waiting_;
  int64_t used_ = 0;
  std::optional<int64_t> awaited_room_;
  bool is_complete_ = false;
  std::optional<error> failure_;
  pull_report report_;
};

} // namespace shardwire::sync
