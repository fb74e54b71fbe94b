#pragma once

#include <functional>
#include <memory>

#include "shardwire/base/async/future.hpp"

namespace shardwire {

using task = std::function<void()>;

template <class T>
using callback = std::function<void(expected<T>)>;

/// One thread that runs tasks in turn: an event loop, or the actor of a service. What lives on an
/// executor needs no lock, and must never block.
class executor {
public:
  virtual ~executor() = default;

  /// The one whose thread this is, or null.
  static executor* current() { return current_; }

  /// From any thread. Once the executor has ended, the task is dropped.
  virtual void post(task work) = 0;

  /// For its own thread. The task runs after the delay, unless the result has been dropped by then.
  virtual std::shared_ptr<void> schedule(duration delay, task work) = 0;

  virtual std::shared_ptr<executor> share() = 0;

protected:
  static inline thread_local executor* current_ = nullptr;
};

/// Runs a task on an executor after a delay, unless it is destroyed or replaced first.
class timer {
public:
  timer() = default;
  timer(executor& on, duration delay, task work) : state_(on.schedule(delay, std::move(work))) {}
  timer(timer&&) = default;
  timer& operator=(timer&&) = default;

  /// Whether it has been set, though its time may have passed.
  explicit operator bool() const { return state_ != nullptr; }

private:
  std::shared_ptr<void> state_;
};

} // namespace shardwire
