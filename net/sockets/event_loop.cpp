#include "shardwire/net/sockets/event_loop.hpp"

#include <fcntl.h>
#include <sched.h>

#include <algorithm>
#include <csignal>
#include <utility>

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>

#include "shardwire/base/async/polling.hpp"
#include "shardwire/base/fail.hpp"

namespace shardwire {

namespace asio = boost::asio;

namespace {

/// Asio may already have queued a handler when its object goes, so the handler checks.
auto unless_gone(std::weak_ptr<void> owner, task work) {
  return [owner = std::move(owner), work = std::move(work)](boost::system::error_code) {
    if (!owner.expired())
      work();
  };
}

} // namespace

expected<std::shared_ptr<event_loop>> event_loop::start() {
  try {
    return std::make_shared<event_loop>();
  } catch (const std::exception& problem) {
    return fail(errc::limit, "cannot start the event loop: {}; check `ulimit -n` and `ulimit -u`",
                problem.what());
  }
}

event_loop::event_loop() : context_(std::make_unique<asio::io_context>()) {
  asio::steady_timer opens_the_reactor{*context_}; // Here, where a failure can be reported.
  thread_ = std::thread{[this] {
    pthread_setname_np(pthread_self(), "shardwire.loop");
    sigset_t broken_pipe; // `splice` has no MSG_NOSIGNAL.
    sigemptyset(&broken_pipe);
    sigaddset(&broken_pipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &broken_pipe, nullptr);
    detail::forbid_waiting_on_this_thread();
    current_ = this;
    run();
  }};
}

void event_loop::run() {
  auto busy = asio::make_work_guard(*context_);
  for (idle_poller poller; !context_->stopped(); poller.note_work()) {
    while (run_ready()) {
    }
    if (!poller.poll([this] { return run_ready() || context_->stopped(); }) && prepare_to_sleep())
      context_->run_one();
  }
  // Handlers of closed descriptors still hold their owners.
  context_->restart();
  context_->poll();
}

bool event_loop::run_ready() {
  bool has_run = false;
  // NOLINTNEXTLINE(modernize-loop-convert): a handler may add to the list.
  for (size_t i = 0; i < polled_.size() && !context_->stopped(); ++i)
    if (auto source = polled_[i].lock(); source && source->run_ready())
      has_run = true;
  return context_->poll_one() > 0 || has_run;
}

void event_loop::poll_while_awake(const std::shared_ptr<polled_source>& source) {
  constexpr size_t most = 16; // Each costs every task a look.
  std::erase_if(polled_, std::mem_fn(&std::weak_ptr<polled_source>::expired));
  if (polled_.size() == most)
    return;
  polled_.push_back(source);
  source->set_polled(true);
}

/// False if work has arrived meanwhile.
bool event_loop::prepare_to_sleep() {
  bool has_run = false;
  for (const auto& one : std::exchange(polled_, {}))
    if (auto source = one.lock()) {
      source->set_polled(false);
      has_run = source->run_ready() || has_run;
    }
  return !has_run;
}

event_loop::~event_loop() {
  stop();
}

void event_loop::post(task work) {
  std::lock_guard lock{mutex_};
  if (!stopped_)
    asio::post(*context_, std::move(work));
}

void event_loop::run_and_wait(const task& work) {
  if (std::this_thread::get_id() == thread_.get_id())
    return work();
  std::optional<promise<void>> ran{std::in_place};
  auto result = ran->get_future();
  post([&work, done = *std::exchange(ran, {})] {
    work();
    done.set({});
  });
  static_cast<void>(result.get());
}

void event_loop::stop() {
  {
    std::lock_guard lock{mutex_};
    if (std::exchange(stopped_, true))
      return;
    asio::post(*context_, [this] { context_->stop(); });
  }
  thread_.join();
}

std::shared_ptr<void> event_loop::schedule(duration delay, task work) {
  auto alarm = std::make_shared<asio::steady_timer>(*context_);
  alarm->expires_after(std::min<duration>(delay, std::chrono::years{100})); // No overflow.
  alarm->async_wait(unless_gone(alarm, std::move(work)));
  return alarm;
}

struct watched_fd::state : asio::posix::stream_descriptor {
  using asio::posix::stream_descriptor::stream_descriptor;
};

watched_fd::watched_fd(event_loop& loop, unique_fd file)
    : state_(std::make_shared<state>(loop.context())) {
  ::fcntl(file.get(), F_SETFL, ::fcntl(file.get(), F_GETFL) | O_NONBLOCK);
  // On failure it stays closed, and its user's first read or write reports that.
  boost::system::error_code problem;
  if (!state_->assign(file.get(), problem))
    static_cast<void>(file.release());
}

int watched_fd::get() const {
  return state_ ? state_->native_handle() : -1;
}

void watched_fd::when_readable(task work) {
  if (state_)
    state_->async_wait(state::wait_read, unless_gone(state_, std::move(work)));
}

void watched_fd::when_writable(task work) {
  if (state_)
    state_->async_wait(state::wait_write, unless_gone(state_, std::move(work)));
}

unique_fd watched_fd::release() {
  auto last = std::move(state_);
  return unique_fd{last ? last->release() : -1};
}

} // namespace shardwire
