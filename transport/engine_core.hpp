#pragma once

#include <unordered_map>

#include "shardwire/transport/buffer_table.hpp"
#include "shardwire/transport/router.hpp"
#include "shardwire/transport/segment_map.hpp"

namespace shardwire {

class operation;

using pin_list = std::vector<std::shared_ptr<const pin>>;

/// The parts of an engine. What is not marked thread-safe belongs to the loop.
struct engine_core {
  engine_core(settings chosen, std::shared_ptr<event_loop> started)
      : options(std::move(chosen)), loop(std::move(started)) {}

  backend_context context() { return {options, *loop, workers, door, *buffers}; }

  const settings options;
  const std::shared_ptr<event_loop> loop;
  worker_pool workers{options.copy_threads};
  gateway door{*loop};
  backend_list backends;
  const std::shared_ptr<buffer_table> buffers = std::make_shared<buffer_table>(); ///< Thread-safe.
  std::shared_ptr<segment_map> segments;                                          ///< Thread-safe.
  std::optional<router> routes;
  session_table sessions;

  /// Pins local memory that is not registered yet, somewhere off the loop. A runtime sends this
  /// work to its registration actor.
  std::function<future<pin_list>(std::vector<view>)> registrar;

  std::unordered_map<const operation*, std::shared_ptr<operation>> operations;
  bool closing = false;
  task on_idle; ///< Runs when the last operation has ended.

  std::deque<std::atomic<int64_t>> bytes_by_backend;
  std::atomic<int64_t> retries = 0;
};

} // namespace shardwire
