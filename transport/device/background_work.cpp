#include "shardwire/transport/device/background_work.hpp"

#include <algorithm>

namespace shardwire {

namespace {

constexpr int64_t bytes_per_thread = 1 << 20;
constexpr int64_t bytes_per_turn = 8 << 20;

/// The steps that some threads take in turn.
struct shared_steps : std::enable_shared_from_this<shared_steps> {
  explicit shared_steps(worker_pool& pool) : workers(pool) {}

  void queue_turn() {
    workers.post([self = shared_from_this()] { self->take_turn(); });
  }

  /// Goes to the back of the queue now and then, so that transfers are not starved.
  void take_turn() {
    for (int64_t bytes = 0; bytes < bytes_per_turn;) {
      auto index = next++;
      if (index >= count || has_failed)
        return leave();
      auto handled = take_step(index);
      if (!handled && !has_failed.exchange(true))
        outcome = unexpected{handled.error()};
      bytes += handled.value_or(0);
    }
    queue_turn();
  }

  expected<int64_t> take_step(size_t index) const try {
    return step(index);
  } catch (const std::bad_alloc&) {
    return unexpected{error{errc::limit, "out of memory; free some"}};
  }

  void leave() {
    if (--running > 0)
      return;
    step = {}; // Before the result, so that the caller finds its memory released.
    done.set(outcome);
  }

  worker_pool& workers;
  size_t count = 0;
  std::function<expected<int64_t>(size_t)> step;
  std::atomic<size_t> next = 0;
  std::atomic<int64_t> running = 0;
  std::atomic<bool> has_failed = false;
  expected<void> outcome;
  promise<void> done;
};

} // namespace

future<void> for_each_in_background(worker_pool& workers, size_t count, int64_t bytes,
                                    std::function<expected<int64_t>(size_t)> step) {
  if (count == 0)
    return future<void>::of({});
  auto shared = std::make_shared<shared_steps>(workers);
  shared->count = count;
  shared->step = std::move(step);
  shared->done.on_cancel([](const error&) {});
  auto threads = std::clamp<int64_t>(bytes / bytes_per_thread, 1, workers.size());
  shared->running = threads;
  for (int64_t i = 0; i < threads; ++i)
    shared->queue_turn();
  return shared->done.get_future();
}

} // namespace shardwire
