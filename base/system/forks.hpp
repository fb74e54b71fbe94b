#pragma once

// Keeping a forked child, such as a data loader's worker, out of its parent's way.

#include <atomic>
#include <memory>

#include "shardwire/base/system/unique_fd.hpp"

namespace shardwire {

/// Rises in each forked child.
int fork_depth();

/// Rises in the parent, before each fork.
int64_t forks_so_far();

/// A child's copy would keep the connection open after this process had closed it, or had died.
unique_fd closed_in_forks(unique_fd socket);

/// One `T` that is never destroyed. A forked child gets a new one, since what the parent's holds
/// is not the child's, and its locks may be held by threads that the child lacks.
template <class T>
T& of_this_process() {
  struct instance {
    int depth = fork_depth();
    T value;
  };
  static std::atomic<instance*> latest = nullptr;
  auto* seen = latest.load();
  while (seen == nullptr || seen->depth != fork_depth())
    if (auto fresh = std::make_unique<instance>();
        latest.compare_exchange_strong(seen, fresh.get()))
      return fresh.release()->value;
  return seen->value;
}

} // namespace shardwire
