#include "shardwire/base/async/worker_pool.hpp"

#include <sched.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <utility>

namespace shardwire {

struct worker_pool::queue {
  void serve() {
    for (std::unique_lock lock{mutex};;) {
      changed.wait(lock, [this] { return is_closed || !tasks.empty(); });
      if (tasks.empty())
        return;
      auto next = std::move(tasks.front());
      tasks.pop_front();
      lock.unlock();
      std::exchange(next, {})();
      lock.lock();
    }
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::deque<task> tasks;
  std::vector<std::thread> threads;
  bool is_closed = false;
};

namespace {

int usable_cores() {
  cpu_set_t cores;
  return ::sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 8;
}

} // namespace

worker_pool::worker_pool(int threads)
    : size_(threads > 0 ? threads : std::min(usable_cores(), 8)),
      queue_(std::make_shared<queue>()) {}

void worker_pool::post(task work) {
  std::unique_lock lock{queue_->mutex};
  auto& threads = queue_->threads;
  try {
    // A task that is posted while the pool ends still runs, on the thread that has posted it.
    for (bool is_first = threads.empty() && !queue_->is_closed;
         is_first && std::ssize(threads) < size_;)
      threads.emplace_back(&queue::serve, queue_);
  } catch (const std::system_error&) { // NOLINT(bugprone-empty-catch): fewer threads will do.
  }
  if (threads.empty()) {
    lock.unlock();
    return work();
  }
  queue_->tasks.push_back(std::move(work));
  lock.unlock();
  queue_->changed.notify_one();
}

std::vector<std::thread> worker_pool::close() {
  std::lock_guard lock{queue_->mutex};
  queue_->is_closed = true;
  queue_->changed.notify_all();
  return std::exchange(queue_->threads, {});
}

void worker_pool::join() {
  for (auto& one : close())
    one.join();
}

void worker_pool::detach() {
  for (auto& one : close())
    one.detach();
}

} // namespace shardwire
