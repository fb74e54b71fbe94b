#pragma once

#include <unordered_map>

#include "shardwire/transport/buffer_table.hpp"
#include "shardwire/transport/engine/router.hpp"
#include "shardwire/transport/engine/session_table.hpp"
#include "shardwire/transport/engine/tcp_fallback.hpp"
#include "shardwire/transport/executor/staging_pool.hpp"

namespace shardwire {

class operation;

/// The parts of an engine. What is not marked thread-safe belongs to the loop.
struct engine_core {
  engine_core(settings chosen, std::shared_ptr<event_loop> started, std::shared_ptr<logger> made);

  backend_context context() {
    return {options, *loop, workers, door, *buffers, *segments, *log, *gpu};
  }

  /// Cancels the future when the time, by default the configured one, is up. Thread-safe.
  template <class T>
  future<T> with_deadline(future<T> pending, std::optional<duration> timeout = {}) {
    // Weakly, or the timer would keep a result such as a buffer alive after its last user.
    auto expire = [cancel = pending.weak_cancel(), limit = timeout.value_or(options.timeout)] {
      cancel(detail::timed_out(limit));
    };
    auto number = ++last_deadline;
    loop->post([this, number, expire, limit = timeout.value_or(options.timeout)] {
      deadlines[number] = timer{*loop, limit, expire};
    });
    pending.on_done([this, on = loop, number](const expected<T>&) {
      on->post([this, number] { deadlines.erase(number); });
    });
    return pending;
  }

  /// At once if the map knows all of the memory, and otherwise through `registrar`. Thread-safe.
  future<pin_list> pin_all(std::vector<view> tensors) const;

  /// Refuses a view that cannot become a buffer. Thread-safe.
  static expected<void> check_exposure(const view& tensor, const buffer_options& options);

  /// Makes a buffer of a checked view, or names the tensor in the pin's error. Thread-safe.
  expected<buffer> expose(const view& tensor, const buffer_options& chosen,
                          const expected<std::shared_ptr<const pin>>& memory) const;

  const settings options;
  const std::shared_ptr<event_loop> loop;
  const std::shared_ptr<logger> log;
  worker_pool workers{options.copy_threads};
  worker_pool registering{1}; ///< Apart, so that a slow scanner holds up no copy.
  gateway door{*loop};
  std::shared_ptr<link_table> links;
  backend_list backends;
  std::string missing_backends; ///< Why the others cannot work here.
  const std::shared_ptr<buffer_table> buffers = std::make_shared<buffer_table>(); ///< Thread-safe.
  const std::shared_ptr<segment_map> segments;                                    ///< Thread-safe.
  const std::shared_ptr<gpu_ledger> gpu = std::make_shared<gpu_ledger>();
  /// Apart, or two engines that wait for each other's slots could hold all of their own.
  const std::shared_ptr<staging_pool> own_slots;
  const std::shared_ptr<staging_pool> lent_slots;
  std::optional<router> routes;
  session_table sessions;
  tcp_fallback fallback{context()};

  /// Pins local memory that is not registered yet, somewhere off the loop. A runtime sends this
  /// work to its registration actor.
  std::function<future<pin_list>(std::vector<view>)> registrar;
  /// Runs other work on the map, such as evicting, where registrations are made. Thread-safe.
  std::function<void(task)> on_map_thread = [this](task work) {
    registering.post(std::move(work));
  };

  std::unordered_map<const operation*, std::shared_ptr<operation>> operations;
  std::mutex conversions_mutex;
  std::vector<future<void>> conversions;
  std::unordered_map<uint64_t, timer> deadlines;
  std::atomic<uint64_t> last_deadline = 0;
  bool closing = false;
  task on_idle; ///< Runs when the last operation has ended.

  std::deque<std::atomic<int64_t>> bytes_by_backend;
  std::atomic<int64_t> retries = 0;
  std::atomic<int64_t> failed_transfers = 0;
};

/// All of the pins, or the first error.
expected<pin_list> all_or_none(const std::vector<expected<std::shared_ptr<const pin>>>& pins);

} // namespace shardwire
