#pragma once

#include <mutex>

#include "shardwire/transport/engine/counters.hpp"

namespace shardwire {

/// Which routes GPU memory has taken, and why not the better ones. Thread-safe.
class gpu_ledger {
public:
  void count_bytes(const std::string& route, int64_t bytes) {
    std::lock_guard lock{mutex_};
    figures_.bytes_by_route[route] += bytes;
  }

  void count_registration(const std::string& route) {
    std::lock_guard lock{mutex_};
    ++figures_.registrations_by_route[route];
  }

  void note_refusal(const std::string& route, const std::string& reason) {
    std::lock_guard lock{mutex_};
    figures_.why_not[route] = reason;
  }

  void add_staging_bytes(int64_t bytes) {
    std::lock_guard lock{mutex_};
    figures_.staging_bytes += bytes;
  }

  gpu_counters figures() const {
    std::lock_guard lock{mutex_};
    return figures_;
  }

private:
  mutable std::mutex mutex_;
  gpu_counters figures_;
};

} // namespace shardwire
