#pragma once

// The one way to give a GPU work: in batches, a few at a time, so that it stays busy and a cancel
// is soon quiet.

#include "shardwire/base/fail.hpp"
#include "shardwire/transport/cuda/kernels.hpp"
#include "shardwire/transport/cuda/progress_thread.hpp"
#include "shardwire/transport/cuda/work.hpp"

namespace shardwire::cuda {

inline constexpr int64_t block_threads = 256;

/// Cuts some work into batches. Its functions run on the progress thread.
class batch_source {
public:
  enum class need : uint8_t { no_table, table_if_loaded, table };

  /// Takes a batch's results, once it has ended. It may be empty.
  using collector = std::function<expected<void>()>;

  virtual ~batch_source() = default;

  virtual bool has_more() const = 0;
  virtual expected<void> may_go_on() { return {}; }
  virtual need next_need() const { return need::table; }

  /// Its context is current. The table is the batch's own until it has been collected.
  virtual expected<collector> queue_batch(CUstream stream, const launch_table* table) = 0;
};

/// The batches run in order. A cancel or a failure ends it after those that are queued, and the
/// source has been destroyed when the result comes. It calls no driver on the caller's thread.
future<void> run_batches(context home, lane where, std::unique_ptr<batch_source> source);

expected<void> launch(CUfunction kernel, CUstream on, unsigned blocks, unsigned threads,
                      void* argument);

/// With one block for each of the table's tasks.
inline expected<void> launch_tasks(CUfunction kernel, CUstream on, const launch_table& table,
                                   size_t tasks, uint64_t seed = 0) {
  table_arguments arguments{table.on_device, seed};
  return launch(kernel, on, tasks, block_threads, &arguments);
}

} // namespace shardwire::cuda
