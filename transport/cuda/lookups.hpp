#pragma once

// Asking the driver where memory is: seldom, and never on a thread that others wait for.

#include <map>

#include "shardwire/transport/cuda/memory.hpp"

namespace shardwire::cuda {

/// While one lives, its thread asks the driver only once about each allocation, however many
/// tensors lie in it. The answers are true of tensors that were there when it began and are still,
/// so it must span neither a `co_await` nor a callback of the user's. An inner one has no effect.
class lookup_scope {
public:
  lookup_scope() { outermost_ = outermost_ != nullptr ? outermost_ : this; }
  lookup_scope(const lookup_scope&) = delete;
  ~lookup_scope() { outermost_ = outermost_ != this ? outermost_ : nullptr; }

  /// Null outside of any.
  static lookup_scope* current() { return outermost_; }

  const allocation* find(const std::byte* address) const {
    auto next = by_end_.upper_bound(address);
    return next != by_end_.end() && next->second.range.begin <= address ? &next->second : nullptr;
  }

  void add(const allocation& found) { by_end_.insert_or_assign(found.range.end, found); }

private:
  static inline thread_local lookup_scope* outermost_ = nullptr;

  std::map<const std::byte*, allocation> by_end_;
};

/// Runs short calls of the driver, in a `lookup_scope`, for an event loop or an actor. Even those
/// may wait for the driver's locks, as while another thread frees memory. A cancel does not wait
/// for the work, so it must own what it uses.
future<void> on_lookup_thread(std::function<expected<void>()> work);

/// The `context_of` each view, by way of that thread. It keeps none of their owners.
future<std::vector<context>> look_up_contexts(const std::vector<const view*>& tensors);

} // namespace shardwire::cuda
