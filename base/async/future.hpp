#pragma once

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

/// The result of an operation that is under way. Copies share it, and dropping one cancels nothing.
/// If the operation uses a view with no owner, dropping the last copy waits for it to end, unless
/// `on_done` was called.
/// Actors never wait for one: they use `await` or `respond` from "shardwire/actors/await.hpp".
template <class T>
class future {
public:
  explicit future(std::shared_ptr<detail::future_state<T>> state) : state_(std::move(state)) {}

  /// A future that is done already.
  static future of(expected<T> result) {
    return future{std::make_shared<detail::future_state<T>>(std::move(result))};
  }

  /// The same future, for an operation on memory that may be freed once its future is gone.
  future awaited_when_dropped() const {
    auto guarded = *this;
    guarded.guard_ = std::make_shared<detail::drop_guard>(state_);
    return guarded;
  }

  bool done() const { return state_->done(); }

  /// Whether it is done within `timeout`. This cancels nothing.
  bool wait_for(duration timeout) const { return state_->wait_for(timeout); }

  expected<T> get() const {
    if (auto waited = state_->wait(); !waited)
      return unexpected{waited.error()};
    return *state_->result;
  }

  /// When time runs out, cancels the operation and returns once its memory is quiet.
  expected<T> get(duration timeout) const {
    if (!wait_for(timeout))
      state_->cancel(detail::timed_out(timeout));
    return get();
  }

  /// Asks the operation to end. Its memory is quiet only once the future is done.
  void cancel(const error& reason = {errc::cancelled, "the operation was cancelled"}) const {
    state_->cancel(reason);
  }

  /// A function that cancels, and that does not keep the result alive.
  std::function<void(const error&)> weak_cancel() const {
    return [weak = std::weak_ptr{state_}](const error& reason) {
      if (auto live = weak.lock())
        live->cancel(reason);
    };
  }

  /// Calls `callback` once, perhaps at once and perhaps on one of Shardwire's threads.
  /// It must not block or throw.
  void on_done(std::function<void(const expected<T>&)> callback) const {
    if (guard_)
      guard_->disarm();
    state_->on_done(
        [state = state_.get(), callback = std::move(callback)] { callback(*state->result); });
  }

  /// A future of `step(value)`, an `expected`, computed as `on_done` would call it. Errors pass
  /// through, and so does cancelling.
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

/// The producing side of a future. When the last copy goes with no result set, the future fails.
template <class T>
class promise {
public:
  future<T> get_future() const { return future<T>{holder_->state}; }

  /// Only the first result counts.
  void set(expected<T> result) const {
    auto kept = holder_->state; // A callback may destroy this promise.
    kept->set(std::move(result));
  }

  /// Takes over cancellation, which otherwise fails the future at once.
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
