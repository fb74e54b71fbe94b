#include "shardwire/base/async/coroutine.hpp"

#include <exception>
#include <mutex>
#include <utility>

#include "shardwire/base/fail.hpp"

namespace shardwire::detail {

struct coroutine_core::cancel_state {
  std::mutex mutex;
  std::optional<error> reason;
  std::weak_ptr<future_core> awaited;
};

namespace {

/// An executor that has ended drops its tasks. The coroutine is then destroyed, which fails its
/// future, and is not left waiting for ever.
struct resumption {
  explicit resumption(std::coroutine_handle<> suspended) : frame(suspended) {}
  resumption(const resumption&) = delete;

  ~resumption() {
    if (frame)
      frame.destroy();
  }

  std::coroutine_handle<> frame;
};

} // namespace

coroutine_core::coroutine_core(future_core& cancellable)
    : home_(executor::current() != nullptr ? executor::current()->share() : nullptr),
      cancel_(std::make_shared<cancel_state>()) {
  cancellable.on_cancel([state = cancel_](const error& reason) {
    std::unique_lock lock{state->mutex};
    state->reason = state->reason.value_or(reason);
    auto awaited = state->awaited.lock();
    lock.unlock();
    if (awaited)
      awaited->cancel(reason);
  });
}

void coroutine_core::wait_for(const std::shared_ptr<future_core>& awaited,
                              std::coroutine_handle<> self) {
  std::unique_lock lock{cancel_->mutex};
  cancel_->awaited = awaited;
  auto reason = cancel_->reason;
  lock.unlock();
  if (reason)
    awaited->cancel(*reason);
  awaited->on_done([home = home_, self] {
    if (!home)
      return self.resume();
    home->post([next = std::make_shared<resumption>(self)] {
      std::exchange(next->frame, nullptr).resume();
    });
  });
}

std::optional<error> coroutine_core::cancellation() const {
  std::lock_guard lock{cancel_->mutex};
  return cancel_->reason;
}

error coroutine_core::current_failure() {
  try {
    throw;
  } catch (const std::bad_alloc&) {
    return {errc::limit, "out of memory; free some, or move fewer tensors at once"};
  } catch (const std::exception& problem) {
    return make_failure(errc::protocol, "a step threw: {}; report this as a bug", problem.what());
  }
}

} // namespace shardwire::detail
