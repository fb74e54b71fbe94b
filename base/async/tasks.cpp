#include "shardwire/base/async/tasks.hpp"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <utility>

namespace shardwire {

future<void> when_all(const std::vector<future<void>>& steps) {
  if (steps.size() <= 1)
    return steps.empty() ? future<void>::of({}) : steps.front();
  auto all = std::make_shared<const std::vector<future<void>>>(steps);
  auto left = std::make_shared<std::atomic<size_t>>(steps.size());
  promise<void> result;
  result.on_cancel([all](const error& reason) {
    for (const auto& step : *all)
      step.cancel(reason);
  });
  for (const auto& step : steps)
    step.on_done([all, left, result](const auto&) {
      if (--*left > 0)
        return;
      auto failed = std::find_if(all->begin(), all->end(), [](auto& one) { return !one.get(); });
      result.set(failed != all->end() ? failed->get() : expected<void>{});
    });
  return result.get_future();
}

future<void> all_or_cancel(const std::vector<future<void>>& steps) {
  auto all = when_all(steps);
  if (steps.size() <= 1)
    return all;
  promise<void> first_failure;
  first_failure.get_future().on_done([cancel = all.weak_cancel()](const expected<void>& outcome) {
    if (!outcome)
      cancel(outcome.error());
  });
  for (const auto& step : steps)
    step.on_done([first_failure](const expected<void>& outcome) {
      if (!outcome)
        first_failure.set(outcome);
    });
  promise<void> result;
  result.on_cancel(all.weak_cancel());
  all.on_done([result, first_failure](const expected<void>& outcome) {
    first_failure.set(outcome);
    result.set(first_failure.get_future().get());
  });
  return result.get_future();
}

future<void> in_parallel(size_t count, size_t width,
                         std::function<future<void>(size_t, size_t)> step) {
  std::atomic<size_t> next = 0;
  auto work = [&](size_t worker) -> future<void> {
    for (size_t index = next++; index < count; index = next++)
      SHARDWIRE_CO_CHECK(step(index, worker));
    co_return {};
  };
  std::vector<future<void>> workers;
  workers.reserve(width);
  for (size_t worker = 0; worker < std::min(width, count); ++worker)
    workers.push_back(work(worker));
  auto all = all_or_cancel(workers);
  co_return co_await all;
}

future<void> sleep_for(duration delay) {
  promise<void> due;
  timer alarm{*executor::current(), delay, [due] { due.set({}); }};
  auto woken = due.get_future();
  co_return co_await woken;
}

/// It has a mutex, since a future may end on any thread.
struct task_group::state {
  std::mutex mutex;
  std::map<uint64_t, std::function<void(const error&)>> cancellers;
  uint64_t last_number = 0;
  std::optional<error> cancelled;
  task on_empty;
};

std::shared_ptr<task_group::state> task_group::make_state() {
  return std::make_shared<state>();
}

void task_group::add(const std::function<void(const error&)>& cancel,
                     const std::function<void(task)>& when_done) const {
  std::unique_lock lock{state_->mutex};
  auto number = ++state_->last_number;
  state_->cancellers[number] = cancel;
  auto reason = state_->cancelled;
  lock.unlock();
  when_done([own = state_, number] {
    std::unique_lock held{own->mutex};
    own->cancellers.erase(number);
    bool is_last = own->cancellers.empty();
    held.unlock();
    if (is_last && own->on_empty)
      own->on_empty();
  });
  if (reason)
    cancel(*reason);
}

void task_group::cancel(const error& reason) const {
  std::unique_lock lock{state_->mutex};
  state_->cancelled = state_->cancelled.value_or(reason);
  auto all = state_->cancellers;
  lock.unlock();
  for (const auto& [number, one] : all)
    one(reason);
}

bool task_group::is_empty() const {
  std::lock_guard lock{state_->mutex};
  return state_->cancellers.empty();
}

void task_group::on_empty(task handler) const {
  state_->on_empty = std::move(handler);
}

future<void> condition::wait() {
  if (waiters_.size() == waiters_.capacity()) // Some may have been cancelled.
    std::erase_if(waiters_, [](const auto& one) { return one.get_future().done(); });
  return waiters_.emplace_back().get_future();
}

void condition::notify() {
  delay_.reset();
  for (const auto& one : std::exchange(waiters_, {}))
    one.set({});
}

void condition::notify_about(size_t count) {
  constexpr size_t few = 32;
  if (count <= few)
    notify();
  else if (!delay_ && !waiters_.empty())
    delay_.emplace(*executor::current(), std::chrono::microseconds{10 * count},
                   [this] { notify(); });
}

future<std::shared_ptr<void>> turn_queue::take() {
  auto turn = waiting_.emplace_back().get_future();
  if (!is_taken_)
    pass_on();
  return turn;
}

void turn_queue::pass_on() {
  while (!waiting_.empty() && waiting_.front().get_future().done())
    waiting_.pop_front(); // It was cancelled.
  is_taken_ = !waiting_.empty();
  if (!is_taken_)
    return;
  auto next = std::move(waiting_.front());
  waiting_.pop_front();
  next.set(std::shared_ptr<void>{this, [](turn_queue* queue) { queue->pass_on(); }});
}

} // namespace shardwire
