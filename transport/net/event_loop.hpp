#pragma once

// Boost.Asio behind a small interface, so that back ends need not compile it.

#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "shardwire/tensor/unique_fd.hpp"
#include "shardwire/transport/future.hpp"

namespace boost::asio {
class io_context;
class thread_pool;
} // namespace boost::asio

namespace shardwire {

using task = std::function<void()>;

template <class T>
using callback = std::function<void(expected<T>)>;

/// The one thread on which an engine's connections and operations change state.
class event_loop : public std::enable_shared_from_this<event_loop> {
public:
  static expected<std::shared_ptr<event_loop>> start();

  event_loop();
  ~event_loop();

  /// From any thread. After `stop` the task is dropped.
  void post(task work);

  /// Runs a task on the loop and waits for it.
  void run_and_wait(const task& work);

  /// Runs what has been posted, then ends the thread.
  void stop();

  boost::asio::io_context& context() { return *context_; }

private:
  std::unique_ptr<boost::asio::io_context> context_;
  std::thread thread_;
  std::mutex mutex_;
  bool stopped_ = false;
};

/// Runs a task on the loop after a delay, unless it is destroyed or replaced first.
class timer {
public:
  timer() = default;
  timer(event_loop& loop, duration delay, task work);
  timer(timer&&) = default;
  timer& operator=(timer&&) = default;

private:
  struct state;
  std::shared_ptr<state> state_;
};

/// A non-blocking descriptor that the loop watches. No task of its runs once it is closed.
class watched_fd {
public:
  watched_fd() = default;
  watched_fd(event_loop& loop, unique_fd file);
  watched_fd(watched_fd&&) = default;
  watched_fd& operator=(watched_fd&&) = default;

  explicit operator bool() const { return state_ != nullptr; }
  int get() const;

  /// Each runs its task once, also on an error or a hang-up.
  void when_readable(task work);
  void when_writable(task work);

  void close() { state_.reset(); }
  unique_fd release();

private:
  struct state;
  std::shared_ptr<state> state_;
};

/// Threads for work that would hold up the loop. They start with the first task.
class worker_pool {
public:
  /// 0 threads means one per usable core, up to 8.
  explicit worker_pool(int threads);
  ~worker_pool();

  int size() const { return size_; }
  void post(task work);

  /// Finishes the tasks that have been posted.
  void join();

private:
  int size_;
  std::once_flag started_;
  std::unique_ptr<boost::asio::thread_pool> threads_;
};

} // namespace shardwire
