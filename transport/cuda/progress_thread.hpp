#pragma once

// The thread that queues work on GPUs and polls for its end.

#include <array>
#include <vector>

#include "shardwire/transport/cuda/driver.hpp"

namespace shardwire::cuda {

enum class progress : uint8_t { none, some, done };

/// Has the thread take the step again and again, in turn with others, until it is done. Polling,
/// because a host function would hold up the caller's stream, and never runs after a fault.
void keep_stepping(std::function<progress()> step);

/// The end of some work in a stream.
class stream_event {
public:
  /// The stream's context must be current.
  static expected<stream_event> at_end_of(CUstream stream, context home);

  /// After an error too, the work before it is over.
  expected<bool> has_passed() const;

private:
  context home_ = nullptr;
  CUstream stream_ = nullptr;
  std::shared_ptr<CUevent_st> event_;
};

struct kernel_set {
  static constexpr int64_t table_bytes = 3 << 19;
  static constexpr int64_t table_count = 8;

  CUfunction copy = nullptr;
  CUfunction atomic = nullptr;
  CUfunction digest = nullptr;
  CUfunction quantise = nullptr;
  CUfunction compare = nullptr;
  CUfunction patch = nullptr;
  pinned_memory tables;
};

/// Pinned memory through which one launch takes its work and gives its results.
struct launch_table {
  kernel_set kernels;
  std::byte* on_host = nullptr;
  uint64_t on_device = 0;

  template <class Table>
  Table& as() const {
    static_assert(sizeof(Table) <= kernel_set::table_bytes);
    return *reinterpret_cast<Table*>(on_host);
  }
};

/// What Shardwire keeps in one context, for as long as that lives.
class context_state {
public:
  static expected<context_state*> of(context home);

  /// Loads them in the background at the first call, and again after a failure. Thread-safe.
  future<kernel_set> kernels();

  /// For the polling thread, in this context.
  expected<CUstream> stream(size_t lane);

  /// For the polling thread. It is null while all are taken, and free again with its last pointer.
  std::shared_ptr<const launch_table> take_table(const kernel_set& loaded);

private:
  context home_ = nullptr;
  std::array<CUstream, 3> streams_{};
  std::array<bool, kernel_set::table_count> is_table_taken_{};
  std::mutex mutex_;
  std::optional<future<kernel_set>> kernels_;
};

} // namespace shardwire::cuda
