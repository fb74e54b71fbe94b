#pragma once

#include <thread>
#include <vector>

#include "shardwire/base/async/executor.hpp"

namespace shardwire {

/// Threads for work that would hold up an executor. They start with the first task. Thread-safe.
class worker_pool {
public:
  /// 0 threads means one per usable core, up to 8.
  explicit worker_pool(int threads);
  ~worker_pool() { join(); }

  int size() const { return size_; }

  /// If the system gives no thread, the task runs at once, which is slow but still right.
  void post(task work);

  /// Finishes the tasks that have been posted.
  void join();

  /// Lets the threads finish their tasks alone, for an owner that must not wait for users' code.
  void detach();

private:
  struct queue;

  std::vector<std::thread> close();

  int size_;
  std::shared_ptr<queue> queue_;
};

} // namespace shardwire
