#include "shardwire/services/sync/reader/stream_queue.hpp"

#include <utility>

namespace shardwire::sync {

bool stream_queue::take(taker next) {
  std::unique_lock lock{mutex_};
  waiting_.push_back(std::move(next));
  serve(lock);
  lock.lock();
  bool has_room = awaited_room_ && fits(*awaited_room_);
  if (has_room)
    awaited_room_.reset();
  return has_room;
}

bool stream_queue::fits(int64_t cost) const {
  return used_ + cost <= capacity_ || !waiting_.empty();
}

bool stream_queue::has_room_for(int64_t cost) {
  std::lock_guard lock{mutex_};
  awaited_room_ = fits(cost) ? std::nullopt : std::optional{cost};
  return !awaited_room_;
}

void stream_queue::add(std::vector<streamed_tensor> batch, bool is_last,
                       const pull_report& so_far) {
  std::unique_lock lock{mutex_};
  report_ = so_far;
  if (failure_)
    return;
  for (auto& one : batch) {
    used_ += cost_of(one.memory.geometry.bytes());
    ready_.push_back(std::move(one));
  }
  is_complete_ = is_last;
  serve(lock);
}

void stream_queue::fail(const error& reason) {
  std::unique_lock lock{mutex_};
  if (failure_ || (is_complete_ && ready_.empty()))
    return;
  failure_ = reason;
  ready_.clear();
  serve(lock);
}

pull_report stream_queue::report() const {
  std::lock_guard lock{mutex_};
  return report_;
}

void stream_queue::serve(std::unique_lock<std::mutex>& lock) {
  std::vector<std::pair<taker, expected<std::optional<streamed_tensor>>>> results;
  while (!waiting_.empty() && (failure_ || is_complete_ || !ready_.empty())) {
    auto& result = results.emplace_back(std::move(waiting_.front()), std::nullopt).second;
    waiting_.pop_front();
    if (failure_) {
      result = unexpected{*failure_};
    } else if (!ready_.empty()) {
      used_ -= cost_of(ready_.front().memory.geometry.bytes());
      result->emplace(std::move(ready_.front()));
      ready_.pop_front();
    }
  }
  lock.unlock();
  for (auto& [to, result] : results)
    to.set(std::move(result));
}

} // namespace shardwire::sync
