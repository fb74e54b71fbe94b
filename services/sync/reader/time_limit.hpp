#pragma once

// How a reader's operations keep time.

#include "shardwire/base/async/tasks.hpp"
#include "shardwire/transport/engine/engine.hpp"

namespace shardwire::sync {

/// The end of a caller's patience.
struct time_limit {
  duration timeout{};
  moment deadline;

  static time_limit of(duration timeout) { return {timeout, now() + timeout}; }
};

/// What work is cancelled with when its time is up. The step that was interrupted knows better what
/// it was waiting for, and replaces this: see `explained`.
inline const error overdue{errc::deadline, "the work is still under way; allow more time"};

inline bool is_overdue(const error& failure) {
  return failure.code == overdue.code && failure.cause.ends_with(overdue.cause);
}

/// The outcome, with what `delay` gives in place of `overdue`.
template <class T, class Delay>
expected<T> explained(expected<T> outcome, const Delay& delay) {
  if (!outcome && is_overdue(outcome.error()))
    return unexpected{delay()};
  return outcome;
}

/// Turns what an operation was waiting for into its error.
error too_late(error delay, duration timeout);

/// Cancels the work at the deadline. `on_late` runs at that moment, before the work has let go of
/// anything.
template <class T>
future<T> within(time_limit limit, future<T> work, task on_late = {}) {
  bool is_late = false;
  timer alarm{*executor::current(), limit.deadline - now(), [&] {
                is_late = true;
                work.cancel(overdue);
                if (on_late)
                  on_late();
              }};
  auto outcome = co_await work;
  if (!outcome && is_late && outcome.error().code == errc::deadline)
    co_return unexpected{too_late(outcome.error(), limit.timeout)};
  co_return outcome;
}

/// Awaiting this fails if the coroutine has been cancelled, and otherwise does nothing.
inline future<void> unless_cancelled() {
  return future<void>::of({});
}

/// Runs a task again and again on the current executor, until it is destroyed.
class ticker {
public:
  ticker(duration period, task work) : period_(period), work_(std::move(work)) { wait(); }
  ticker(const ticker&) = delete;

private:
  void wait();

  duration period_;
  task work_;
  timer next_;
};

/// Says whether one operation's own transfers are stuck. Waiting for anything else, such as a
/// laggard, a ring or a consumer, counts as progress, since that has other bounds.
class progress_meter {
public:
  /// When it was last seen to move bytes, or to have no transfer under way.
  moment last_progress();

  /// When it was last seen to move bytes.
  moment last_move();

  const std::shared_ptr<transfer_progress> counted = std::make_shared<transfer_progress>();

private:
  int64_t bytes_seen_ = 0;
  moment moved_ = now();
  moment idle_ = now();
};

} // namespace shardwire::sync
