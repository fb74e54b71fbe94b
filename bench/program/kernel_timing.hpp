#pragma once

// What the benchmarks of kernels share.

#include <cstring>
#include <ctime>

#include "benchmarks.hpp"
#include "shardwire/base/async/tasks.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/transport/engine/engine_core.hpp"

namespace shardwire {

/// Keeps the times of several runs of one piece of work, and gives their medians.
class stopwatch {
public:
  template <class Work>
  expected<void> time(Work work) {
    auto started = std::chrono::steady_clock::now();
    auto used = std::clock();
    SHARDWIRE_CHECK(work().get());
    cpu_.push_back(static_cast<double>(std::clock() - used) / CLOCKS_PER_SEC);
    wall_.push_back(
        std::chrono::duration<double>{std::chrono::steady_clock::now() - started}.count());
    return check_interrupt();
  }

  double seconds() const { return median(wall_); }
  double cpu_seconds() const { return median(cpu_); }

private:
  std::vector<double> wall_;
  std::vector<double> cpu_;
};

/// One `memcpy` on each of the engine's copy threads.
inline future<void> copy_on_threads(engine& own, const view& source, const view& target,
                                    int64_t bytes) {
  auto& workers = own.core().workers;
  auto each = bytes / workers.size();
  std::vector<future<void>> shares;
  for (int64_t i = 0; i < workers.size(); ++i) {
    promise<void> done;
    shares.push_back(done.get_future());
    workers.post([to = target.data() + i * each, from = source.data() + i * each, each, done] {
      std::memcpy(to, from, each);
      done.set({});
    });
  }
  return when_all(shares);
}

} // namespace shardwire
