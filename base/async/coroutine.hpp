#pragma once

// The one way to write a protocol of several steps: a function that returns a `future` may be a
// coroutine and await other futures, so that the protocol reads from top to bottom.
//
// - It starts at once, and resumes in the executor in which it started: an event loop, or a
//   service's actor. So its state needs no lock. If it started in none, it resumes in whichever
//   thread completes what it awaits.
// - Cancelling its future cancels what it awaits, and still waits for that to end. So it never ends
//   while one of its transfers can touch memory. From then on, every await gives an error.
// - A deadline is a cancellation by a timer. "tasks.hpp" has `with_deadline`, and also groups of
//   tasks, conditions and turns.
// - A parameter that is a reference must outlive the coroutine, so pass temporaries by value.

#include <coroutine>

#include "shardwire/base/async/executor.hpp"

namespace shardwire::detail {

/// The part of a coroutine's state that does not depend on its result.
class coroutine_core {
public:
  /// `cancellable` is the result, whose cancelling this takes over.
  explicit coroutine_core(future_core& cancellable);

  static std::suspend_never initial_suspend() { return {}; }

  /// Suspends until `awaited` is done, and passes cancelling on to it meanwhile.
  void wait_for(const std::shared_ptr<future_core>& awaited, std::coroutine_handle<> self);

  /// Why it was first cancelled, if it was.
  std::optional<error> cancellation() const;

  /// Call it in a `catch`.
  static error current_failure();

private:
  struct cancel_state;

  std::shared_ptr<executor> home_;
  std::shared_ptr<cancel_state> cancel_;
};

template <class T>
struct future_awaiter {
  bool await_ready() const { return awaited->done(); }
  void await_suspend(std::coroutine_handle<> self) const { waiter.wait_for(awaited, self); }

  expected<T> await_resume() const {
    if (auto reason = waiter.cancellation(); reason && *awaited->result)
      return unexpected{*reason};
    return *awaited->result;
  }

  coroutine_core& waiter;
  const std::shared_ptr<future_state<T>>& awaited;
};

template <class T>
struct value_awaiter : std::suspend_never {
  expected<T> await_resume() const { return std::move(value); }

  expected<T>& value;
};

template <class T>
struct coroutine_result {
  promise<T> result;
  std::optional<expected<T>> outcome;
};

/// The promise type of a coroutine that returns `future<T>`.
template <class T>
class coroutine : private coroutine_result<T>, public coroutine_core {
public:
  coroutine() : coroutine_core(*this->result.get_future().state_) {}

  future<T> get_return_object() const { return this->result.get_future(); }
  void return_value(expected<T> value) { this->outcome.emplace(std::move(value)); }
  void unhandled_exception() { return_value(unexpected{current_failure()}); }

  /// Only named values can be awaited, since GCC 12.2 destroys some temporaries of an expression
  /// with `co_await` twice.
  template <class U>
  future_awaiter<U> await_transform(future<U>& named) {
    return {*this, named.state_};
  }

  template <class U>
  static value_awaiter<U> await_transform(expected<U>& named) {
    return {{}, named};
  }

  struct finisher : std::suspend_always {
    /// The frame goes first, so that the caller finds its memory and leases released.
    static void await_suspend(std::coroutine_handle<coroutine> self) noexcept {
      coroutine_result<T> last{std::move(static_cast<coroutine_result<T>&>(self.promise()))};
      self.destroy();
      last.result.set(std::move(*last.outcome));
    }
  };

  static finisher final_suspend() noexcept { return {}; }
};

} // namespace shardwire::detail

template <class T, class... Arguments>
struct std::coroutine_traits<shardwire::future<T>, Arguments...> {
  using promise_type = shardwire::detail::coroutine<T>;
};

// NOLINTBEGIN(bugprone-macro-parentheses): `name` is a declarator.

/// Declares `name` as the outcome of a future, which is an `expected`.
#define SHARDWIRE_AWAIT(name, ...)     \
  auto name##_pending = (__VA_ARGS__); \
  auto name = co_await name##_pending

/// Declares `name` as the value of a future or an `expected`, or ends the coroutine with its error.
#define SHARDWIRE_CO_TRY(name, ...)                             \
  SHARDWIRE_AWAIT(name##_or_error, __VA_ARGS__);                \
  if (!name##_or_error)                                         \
    co_return ::shardwire::unexpected{name##_or_error.error()}; \
  [[maybe_unused]] auto& name = *name##_or_error

/// Ends the coroutine with the error of a future or an `expected`, if it has one.
#define SHARDWIRE_CO_CHECK(...)                            \
  do {                                                     \
    SHARDWIRE_AWAIT(checked_, __VA_ARGS__);                \
    if (!checked_)                                         \
      co_return ::shardwire::unexpected{checked_.error()}; \
  } while (false)

// NOLINTEND(bugprone-macro-parentheses)
