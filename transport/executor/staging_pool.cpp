#include "shardwire/transport/executor/staging_pool.hpp"

#include <algorithm>

namespace shardwire {

future<staging_slot> staging_pool::take(uint64_t user, device_context home) {
  promise<staging_slot> result;
  {
    std::lock_guard lock{mutex_};
    waiting_.push_back({user, home, result});
  }
  serve();
  return result.get_future();
}

void staging_pool::reserve(int64_t count, device_context home) {
  std::unique_lock lock{mutex_};
  auto missing = std::max<int64_t>(std::min(count, count_) - made_, 0);
  made_ += missing;
  reserving_ += missing;
  lock.unlock();
  for (; missing > 0; --missing)
    allocate_(home, slot_bytes).on_done([self = shared_from_this()](const auto& memory) {
      self->take_back(std::nullopt, memory);
    });
}

bool staging_pool::is_starving_someone() {
  std::lock_guard lock{mutex_};
  return std::ranges::count_if(waiting_, [&](const waiter& one) {
           return !taken_.contains(one.user) && !one.result.get_future().done();
         }) > reserving_;
}

int64_t staging_pool::bytes() {
  std::lock_guard lock{mutex_};
  return made_ * slot_bytes;
}

void staging_pool::serve() {
  while (true) {
    std::unique_lock lock{mutex_};
    if (free_.empty() && (made_ == count_ || reserving_ > 0 || is_short_))
      return;
    auto next = waiting_.begin();
    while (next != waiting_.end()) {
      if (next->result.get_future().done()) // It was cancelled.
        next = waiting_.erase(next);
      else if (taken_.contains(next->user) && taken_[next->user] >= share_)
        ++next;
      else
        break;
    }
    if (next == waiting_.end())
      return;
    auto chosen = std::move(*next);
    waiting_.erase(next);
    ++taken_[chosen.user];
    if (free_.empty()) {
      auto count = std::min(at_once_, count_ - made_);
      made_ += count;
      reserving_ += count - 1;
      lock.unlock();
      make_slots(chosen, count);
      continue;
    }
    auto memory = std::move(free_.back());
    free_.pop_back();
    lock.unlock();
    hand_over(chosen, memory);
  }
}

void staging_pool::make_slots(const waiter& first, int64_t count) {
  auto divide = [self = shared_from_this(), first, count](const expected<slot_memory>& block) {
    if (!block) {
      std::lock_guard lock{self->mutex_};
      self->made_ -= count - 1;
      self->reserving_ -= count - 1;
    }
    if (!block || count == 1)
      return self->hand_over(first, block);
    auto slot = [&, size = self->slot_bytes](int64_t index) {
      return slot_memory{dense_at(block->bytes, index * size, dtype::u8, {size}),
                         block->on_device != nullptr ? block->on_device + index * size : nullptr};
    };
    self->hand_over(first, slot(0));
    for (int64_t index = 1; index < count; ++index)
      self->take_back(std::nullopt, slot(index));
  };
  allocate_(first.home, count * slot_bytes).on_done(divide);
}

void staging_pool::hand_over(const waiter& to, const expected<slot_memory>& memory) {
  if (!memory) {
    std::unique_lock lock{mutex_};
    // One that holds a slot already could wait for itself.
    bool can_wait = made_ > 1 && taken_[to.user] == 1;
    if (can_wait)
      waiting_.push_front(to);
    lock.unlock();
    if (!can_wait)
      to.result.set(unexpected{memory.error()});
    return take_back(to.user, memory);
  }
  to.result.set(staging_slot{new slot_memory{*memory},
                             [weak = weak_from_this(), user = to.user](const slot_memory* used) {
                               if (auto self = weak.lock())
                                 self->take_back(user, *used);
                               delete used;
                             }});
}

void staging_pool::take_back(std::optional<uint64_t> user, const expected<slot_memory>& memory) {
  {
    std::lock_guard lock{mutex_};
    if (!user)
      --reserving_;
    else if (--taken_[*user] == 0)
      taken_.erase(*user);
    if (memory)
      free_.push_back(*memory);
    else
      --made_;
    is_short_ = !memory && made_ > 0;
  }
  serve();
}

} // namespace shardwire
