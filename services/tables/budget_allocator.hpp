#pragma once

#include "shardwire/transport/device/device_context.hpp"
#include "shardwire/transport/shm/arena_pool.hpp"

namespace shardwire::tables {

/// A rank's device memory. Bytes count until the device has them back, which may be well after
/// their last view has gone. Thread-safe, with one thread at a time in `allocate`.
class budget_allocator : public std::enable_shared_from_this<budget_allocator> {
public:
  budget_allocator(device_context home, int64_t budget);

  device_context home() const { return home_; }

  expected<view> allocate(const geometry& dense);

  int64_t used() const { return used_; }
  int64_t peak() const { return peak_; }
  void reset_peak() { peak_ = used(); }

  /// `listener` runs on any thread, after each release.
  void on_release(std::function<void()> listener);

  /// False if more are still in use at the end of that time.
  bool await_at_most(int64_t bytes, duration timeout);

private:
  expected<view> allocate_bytes(int64_t bytes);
  void count_release(int64_t bytes);

  device_context home_;
  std::optional<arena_pool> pool_;
  std::atomic<int64_t> used_ = 0;
  std::atomic<int64_t> peak_ = 0;
  std::mutex mutex_;
  std::condition_variable released_;
  std::function<void()> listener_;
};

} // namespace shardwire::tables
