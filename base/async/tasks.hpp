#pragma once

// Putting futures together, for coroutines and for callbacks alike.

#include <deque>
#include <map>
#include <vector>

#include "shardwire/base/async/clock.hpp"
#include "shardwire/base/async/coroutine.hpp"

namespace shardwire {

template <class T>
future<T> failed_future(error reason) {
  return future<T>::of(unexpected{std::move(reason)});
}

/// The same future without its value.
template <class T>
future<void> completion_of(const future<T>& work) {
  return work.then([](const T&) { return expected<void>{}; });
}

/// The same result in a future whose cancelling fails only itself, for work that others await too.
template <class T>
future<T> observe(const future<T>& shared) {
  promise<T> result;
  shared.on_done([result](const expected<T>& outcome) { result.set(outcome); });
  return result.get_future();
}

/// Succeeds when the work has ended, however it has. Cancelling it leaves the work alone.
template <class T>
future<void> when_done(const future<T>& work) {
  promise<void> result;
  work.on_done([result](const expected<T>&) { result.set({}); });
  return result.get_future();
}

/// The same result in a future that ignores cancelling, for work that must run to its end.
template <class T>
future<T> uncancellable(const future<T>& work) {
  promise<T> result;
  result.on_cancel([](const error&) {});
  work.on_done([result](const expected<T>& outcome) { result.set(outcome); });
  return result.get_future();
}

/// From any thread: the result of the future that `start` gives when it runs on the executor.
template <class Start>
auto start_on(executor& home, Start start) {
  using outcome = decltype(start().get());
  promise<typename outcome::value_type> result;
  auto cancel = std::make_shared<std::function<void(const error&)>>();
  result.on_cancel([home = home.share(), cancel](const error& reason) {
    home->post([cancel, reason] { (*cancel)(reason); }); // Tasks run in order, so it is set.
  });
  home.post([result, cancel, start = std::move(start)]() mutable {
    auto work = Start{std::move(start)}();
    *cancel = work.weak_cancel();
    work.on_done([result](const outcome& last) { result.set(last); });
  });
  return result.get_future();
}

/// Done when all are, with the first one's error that has one. Cancelling it cancels each.
future<void> when_all(const std::vector<future<void>>& steps);

/// The same, but the first step to fail cancels the others, and its error counts.
future<void> all_or_cancel(const std::vector<future<void>>& steps);

/// Runs `step(index, worker)` for each index below `count`, in `width` workers that each take the
/// next index when they are free. It fails as `all_or_cancel` does.
future<void> in_parallel(size_t count, size_t width,
                         std::function<future<void>(size_t index, size_t worker)> step);

// The rest is for the thread of an executor.

future<void> sleep_for(duration delay);

/// Cancels the work with `late` when time is up, and ends when the work has.
template <class T>
future<T> with_deadline(future<T> work, duration timeout, error late) {
  timer alarm{*executor::current(), timeout, [&] { work.cancel(late); }};
  co_return co_await work;
}

/// Futures that are under way, and can be cancelled together.
class task_group {
public:
  /// Gives the future back. It is cancelled at once if the group has been.
  template <class T>
  future<T> add(future<T> work) {
    add(work.weak_cancel(),
        [work](const task& ended) { work.on_done([ended](const auto&) { ended(); }); });
    return work;
  }

  void cancel(const error& reason) const;
  bool is_empty() const;

  /// Runs on any thread, whenever the last future has ended. Set it before the first is added.
  void on_empty(task handler) const;

private:
  struct state;

  void add(const std::function<void(const error&)>& cancel,
           const std::function<void(task)>& when_done) const;
  static std::shared_ptr<state> make_state();

  std::shared_ptr<state> state_ = make_state();
};

/// Wakes the coroutines that wait for some state to change, which then look at it again.
class condition {
public:
  future<void> wait();
  void notify();

  /// For waiters that look at `count` things whenever one has changed. Where there are many, it
  /// wakes them after a moment, so that their time does not grow with the square of the count.
  void notify_about(size_t count);

private:
  std::vector<promise<void>> waiters_;
  std::optional<timer> delay_;
};

/// Lets coroutines take turns, in the order in which they ask. It must outlive the turns.
class turn_queue {
public:
  /// The turn lasts until this future and its value have gone.
  future<std::shared_ptr<void>> take();

private:
  void pass_on();

  std::deque<promise<std::shared_ptr<void>>> waiting_;
  bool is_taken_ = false;
};

} // namespace shardwire
