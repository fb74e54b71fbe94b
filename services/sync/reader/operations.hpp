#pragma once

#include "shardwire/services/sync/reader/subscriber_state.hpp"

namespace shardwire::sync {

// A subscriber's operations, which are coroutines in its actor. Those that give a number give the
// version.

/// A pull or a stage. It tries again when a lease or a source is lost.
future<int64_t> fetch(subscriber_state& own, bool is_staging, std::optional<int64_t> version,
                      time_limit limit);

/// Only the hook is under the limit, since half a commit helps nobody.
future<int64_t> commit(subscriber_state& own, duration hook_timeout);

/// Leases the held version, and has both sides digest it.
future<int64_t> verify(subscriber_state& own);

/// For `subscriber::available`. With `patience`, it waits for as long as the sources show that they
/// live.
future<int64_t> await_version(subscriber_state& own, int64_t lowest,
                              std::optional<duration> patience);

future<void> invalidate(subscriber_state& own);

/// For a caller's arguments.
expected<void> check_sources(const std::vector<publisher_handle>& sources);
expected<void> check_version(std::optional<int64_t> version);

/// Counts an operation's failed tries, and says whether another is worthwhile.
class retry_budget {
public:
  bool allows(const error& failure, bool takes_any_version = false);

private:
  int losses_ = 0;
};

} // namespace shardwire::sync
