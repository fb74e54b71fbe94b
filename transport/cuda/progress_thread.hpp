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

/// Words of pinned memory, in one of which each launch of a cast reports an overflow. It is for the
/// polling thread.
class overflow_words {
public:
  static constexpr int64_t bytes = 4096;

  explicit overflow_words(pinned_memory memory);

  size_t available() const { return free_.size(); }

  /// A word that holds 0, and is free again when its last pointer goes. One must be available.
  std::shared_ptr<double> take();

  uint64_t on_device(const double* word) const;

private:
  pinned_memory memory_;
  std::vector<double*> free_;
};

struct kernel_set {
  CUfunction copy = nullptr;
  CUfunction atomic = nullptr;
  CUfunction digest = nullptr;
  CUfunction quantise = nullptr;
  pinned_memory mailbox; ///< Where an atomic leaves its result.
  pinned_memory digest_table;
  std::shared_ptr<overflow_words> overflows;
};

/// What Shardwire keeps in one context, for as long as that lives.
class context_state {
public:
  static expected<context_state*> of(context home);

  /// Loads them in the background at the first call, and again after a failure. Thread-safe.
  future<kernel_set> kernels();

  /// These three are for the polling thread, in this context.
  expected<CUstream> stream(size_t lane);
  bool is_mailbox_taken = false;
  bool is_digest_table_taken = false;

private:
  context home_ = nullptr;
  std::array<CUstream, 3> streams_{};
  std::mutex mutex_;
  std::optional<future<kernel_set>> kernels_;
};

expected<void> launch(CUfunction kernel, CUstream on, unsigned blocks, unsigned threads,
                      void* argument);

} // namespace shardwire::cuda
