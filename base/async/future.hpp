#pragma once

/// Every operation that waits returns a `future`. How you take its result depends on who you are.
///
/// | Caller | Call | Effect |
/// |---|---|---|
/// | A thread | `get()`, `get(timeout)` | Blocks until the operation has ended. |
/// | An actor | `await(self, future, handler)` | Runs `handler(expected<T>)` in the actor. |
/// | An actor | `return respond(self, future);` | Answers the current request with the result. |
/// | Anyone | `on_done(callback)` | Runs the callback, which must not block. |
///
/// `await` and `respond` are in `shardwire/actors/await.hpp`. An actor should not call `get`, which
/// would block one of the scheduler's threads.
///
/// Once a future is done, whether by success, an error or a timeout, its operation no longer reads
/// or writes your memory.

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "shardwire/base/error.hpp"

namespace shardwire {

/// A length of time. Any whole `std::chrono` duration, such as `std::chrono::seconds{5}`, converts
/// to it.
using duration = std::chrono::nanoseconds;

namespace detail {

/// Marks the calling thread as one that completes futures, and so must never wait for one.
void forbid_waiting_on_this_thread(bool is_forbidden = true);

/// The part of a future's state that does not depend on its type.
class future_core {
public:
  explicit future_core(bool is_done = false) : done_(is_done) {}
  virtual ~future_core() = default;

  bool done() const;
  /// Fails at once on a thread that may not wait.
  expected<void> wait() const;
  bool wait_for(duration timeout) const;
  void on_done(std::function<void()> callback);
  void cancel(const error& reason);
  void on_cancel(std::function<void(const error&)> handler);
  virtual void set_error(const error& failure) = 0;

protected:
  /// Runs `store` and the callbacks, unless there is a result already.
  void complete(const std::function<void()>& store);

private:
  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  std::atomic<bool> done_; ///< Set under the mutex, after the result.
  std::vector<std::function<void()>> callbacks_;
  std::function<void(const error&)> canceller_;
};

/// What a promise and its futures share. The result is set once, and never changes after that.
template <class T>
class future_state final : public future_core {
public:
  future_state() = default;
  explicit future_state(expected<T> value) : future_core(true), result(std::move(value)) {}

  void set(expected<T> value) {
    complete([&] { result.emplace(std::move(value)); });
  }

  void set_error(const error& failure) override { set(unexpected{failure}); }

  std::optional<expected<T>> result;
};

error timed_out(duration timeout);

template <class T>
class coroutine;

/// Waits for an operation when the last future of it is dropped, unless a callback will hear of it.
class drop_guard {
public:
  explicit drop_guard(std::shared_ptr<future_core> state) : state_(std::move(state)) {}
  drop_guard(const drop_guard&) = delete;
  ~drop_guard();

  /// Gives whether it was still armed.
  bool disarm() { return is_armed_.exchange(false); }

private:
  std::shared_ptr<future_core> state_;
  std::atomic<bool> is_armed_ = true;
};

} // namespace detail

/// The result of an operation that may still be under way. Copies share one result, and all methods
/// may be called from any number of threads at once.
///
/// Dropping a future does not cancel its operation. If a transfer or a conversion uses a view that
/// has no `owner`, dropping the last copy of its future waits for the end, as with `std::async`, so
/// that you can free the memory next. It does not wait after `on_done`, `await` or `respond`, since
/// they tell you of the end. Nor does it wait in a callback on Shardwire's event loop, which cannot
/// wait.
template <class T>
class future {
public:
  /// Internal. Futures come from operations, from a `promise` or from `of`.
  explicit future(std::shared_ptr<detail::future_state<T>> state) : state_(std::move(state)) {}

  /// A future that is already done, with that value or error.
  static future of(expected<T> result) {
    return future{std::make_shared<detail::future_state<T>>(std::move(result))};
  }

  /// Internal. The same future, for an operation on memory that may be freed once its future is
  /// gone.
  future awaited_when_dropped() const {
    auto guarded = *this;
    guarded.guard_ = std::make_shared<detail::drop_guard>(state_);
    return guarded;
  }

  /// Whether the result is there. It never blocks.
  bool done() const { return state_->done(); }

  /// Blocks until the result is there or `timeout` has passed, and returns whether it is there. It
  /// cancels nothing. On a thread where `get` may not wait, it returns at once.
  bool wait_for(duration timeout) const { return state_->wait_for(timeout); }

  /// Blocks until the operation has ended, and returns a copy of its result. It may be called
  /// again. Shardwire's own event loop and actors must never wait, so in a callback or a hook that
  /// runs there it fails with `errc::invalid_argument` unless the future is already done.
  expected<T> get() const {
    if (auto waited = state_->wait(); !waited)
      return unexpected{waited.error()};
    return *state_->result;
  }

  /// Like `get()`, but cancels the operation once `timeout` has passed. It then waits until the
  /// operation has stopped touching memory, and fails with `errc::deadline` unless the operation
  /// finished first. On a thread where `get` may not wait, it cancels at once.
  expected<T> get(duration timeout) const {
    if (!wait_for(timeout))
      state_->cancel(detail::timed_out(timeout));
    return get();
  }

  /// Asks the operation to end with the error `reason`, and does not wait. The operation may touch
  /// its memory until the future is done, and may still succeed. It does nothing to a future that
  /// is done.
  void cancel(const error& reason = {errc::cancelled, "the operation was cancelled"}) const {
    state_->cancel(reason);
  }

  /// Internal. A function that cancels, and that does not keep the result alive.
  std::function<void(const error&)> weak_cancel() const {
    return [weak = std::weak_ptr{state_}](const error& reason) {
      if (auto live = weak.lock())
        live->cancel(reason);
    };
  }

  /// Calls `callback` once with the result. If the future is done, the callback runs at once on
  /// this thread. Otherwise it runs on the thread that ends the operation, usually one of
  /// Shardwire's. It must not block or throw. A future may have several callbacks.
  void on_done(std::function<void(const expected<T>&)> callback) const {
    if (guard_)
      guard_->disarm();
    state_->on_done(
        [state = state_.get(), callback = std::move(callback)] { callback(*state->result); });
  }

  /// Returns a future of `step(value)`, where `step` returns an `expected`. The step runs as a
  /// callback of `on_done` does. An error skips the step and becomes the new future's result, and
  /// cancelling the new future cancels this one. `T` must not be `void`.
  template <class Step>
  auto then(const Step& step) const {
    using mapped = typename std::invoke_result_t<Step, const T&>::value_type;
    auto next = std::make_shared<detail::future_state<mapped>>();
    bool is_guarded = guard_ && guard_->disarm();
    next->on_cancel(weak_cancel());
    on_done([next, step](const expected<T>& result) {
      next->set(result ? step(*result) : unexpected{result.error()});
    });
    return is_guarded ? future<mapped>{next}.awaited_when_dropped() : future<mapped>{next};
  }

private:
  template <class>
  friend class detail::coroutine;

  std::shared_ptr<detail::future_state<T>> state_;
  std::shared_ptr<detail::drop_guard> guard_;
};

/// The producing side of a future, for operations of your own. Copies share one result, and all
/// methods may be called from any thread. If the last copy is destroyed with no result set, the
/// future fails with `errc::cancelled`.
template <class T>
class promise {
public:
  /// A future of this promise's result. It may be called more than once.
  future<T> get_future() const { return future<T>{holder_->state}; }

  /// Sets the result, and runs the future's callbacks on this thread. Only the first result counts.
  void set(expected<T> result) const {
    auto kept = holder_->state; // A callback may destroy this promise.
    kept->set(std::move(result));
  }

  /// Has `future::cancel` call `handler` with the reason, on the cancelling thread and perhaps more
  /// than once. The handler should stop the work, and call `set` once it has stopped. Without a
  /// handler, cancelling fails the future at once.
  void on_cancel(std::function<void(const error&)> handler) const {
    holder_->state->on_cancel(std::move(handler));
  }

private:
  struct holder {
    ~holder() {
      if (!state->done())
        state->set_error({errc::cancelled, "the runtime ended before the operation did"});
    }

    std::shared_ptr<detail::future_state<T>> state = std::make_shared<detail::future_state<T>>();
  };

  std::shared_ptr<holder> holder_ = std::make_shared<holder>();
};

} // namespace shardwire
