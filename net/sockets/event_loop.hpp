#pragma once

// Boost.Asio behind a small interface, so that back ends need not compile it.

#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "shardwire/base/async/executor.hpp"
#include "shardwire/base/async/worker_pool.hpp"
#include "shardwire/base/system/unique_fd.hpp"

namespace boost::asio {
class io_context;
} // namespace boost::asio

namespace shardwire {

/// Work that arrives in memory, where it cannot wake the loop.
class polled_source {
public:
  virtual ~polled_source() = default;

  /// Handles what has arrived. False if that was nothing.
  virtual bool run_ready() = 0;

  /// While this is false, whoever brings work has to wake the loop.
  virtual void set_polled(bool is_polled) = 0;
};

/// The one thread on which an engine's connections and operations change state.
class event_loop final : public executor, public std::enable_shared_from_this<event_loop> {
public:
  static expected<std::shared_ptr<event_loop>> start();

  event_loop();
  ~event_loop() override;

  void post(task work) override;
  std::shared_ptr<void> schedule(duration delay, task work) override;
  std::shared_ptr<executor> share() override { return shared_from_this(); }

  /// Runs a task on the loop and waits for it.
  void run_and_wait(const task& work);

  /// Runs what has been posted, then ends the thread.
  void stop();

  boost::asio::io_context& context() { return *context_; }

  /// Has the loop look at `source` between its tasks, until it next sleeps. It takes only a few.
  /// Call it on the loop.
  void poll_while_awake(const std::shared_ptr<polled_source>& source);

private:
  void run();
  bool run_ready();
  bool prepare_to_sleep();

  std::unique_ptr<boost::asio::io_context> context_;
  std::vector<std::weak_ptr<polled_source>> polled_;
  std::thread thread_;
  std::mutex mutex_;
  bool stopped_ = false;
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

} // namespace shardwire
