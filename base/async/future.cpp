#include "shardwire/base/async/future.hpp"

#include <algorithm>
#include <utility>

#include "shardwire/base/async/polling.hpp"
#include "shardwire/base/fail.hpp"

namespace shardwire::detail {
namespace {

thread_local bool waiting_forbidden = false;
thread_local idle_poller result_poller;

} // namespace

void forbid_waiting_on_this_thread(bool is_forbidden) {
  waiting_forbidden = is_forbidden;
}

bool future_core::done() const {
  return done_;
}

expected<void> future_core::wait() const {
  if (done_)
    return {};
  if (waiting_forbidden)
    return fail(errc::invalid_argument,
                "a callback or hook waited for a future on one of Shardwire's own threads, which "
                "would hang; use on_done there, or wait on a thread of your own");
  while (!wait_for(std::chrono::hours{1})) {
  }
  return {};
}

bool future_core::wait_for(duration timeout) const {
  constexpr duration longest = std::chrono::years{100}; // Keeps the clock from overflowing.
  if (done_ || waiting_forbidden || timeout <= duration{})
    return done_;
  auto is_done = [this] { return done(); };
  if (timeout < poll_time || !result_poller.poll(is_done)) {
    std::unique_lock lock{mutex_};
    changed_.wait_for(lock, std::min(timeout, longest), is_done);
  }
  result_poller.note_work();
  return done_;
}

void future_core::on_done(std::function<void()> callback) {
  {
    std::lock_guard lock{mutex_};
    if (!done_)
      return callbacks_.push_back(std::move(callback));
  }
  callback();
}

void future_core::cancel(const error& reason) {
  std::function<void(const error&)> canceller;
  {
    std::lock_guard lock{mutex_};
    canceller = canceller_;
  }
  if (canceller)
    canceller(reason);
  else
    set_error(reason);
}

void future_core::on_cancel(std::function<void(const error&)> handler) {
  std::lock_guard lock{mutex_};
  if (!done_)
    canceller_ = std::move(handler);
}

void future_core::complete(const std::function<void()>& store) {
  std::vector<std::function<void()>> callbacks;
  std::function<void(const error&)> canceller;
  {
    std::lock_guard lock{mutex_};
    if (done_)
      return;
    store();
    done_ = true;
    callbacks.swap(callbacks_);
    canceller.swap(canceller_);
  }
  changed_.notify_all();
  for (const auto& callback : callbacks)
    callback();
}

drop_guard::~drop_guard() {
  if (is_armed_)
    static_cast<void>(state_->wait());
}

error timed_out(duration timeout) {
  return make_failure(errc::deadline,
                      "no result after {:g} s; check that the peer is running, or allow more time",
                      std::chrono::duration<double>{timeout}.count());
}

} // namespace shardwire::detail
