#pragma once

#include "shardwire/services/sync/reader/subscriber_state.hpp"

namespace shardwire::sync {

/// The end of a caller's patience.
struct time_limit {
  duration timeout{};
  moment deadline;
};

/// A pull or a stage. It tries again when a lease or a source is lost.
std::unique_ptr<operation> make_fetch(subscriber_state& own, promise<int64_t> result,
                                      bool is_staging, std::optional<int64_t> version,
                                      time_limit limit);

std::unique_ptr<operation> make_commit(subscriber_state& own, promise<int64_t> result);

std::unique_ptr<operation> make_verification(subscriber_state& own, promise<int64_t> result,
                                             time_limit limit);

/// For `subscriber::available`. If it `is_patient`, the limit starts again whenever the sources
/// show that they live.
std::unique_ptr<operation> make_lookout(subscriber_state& own, promise<int64_t> result,
                                        int64_t lowest, time_limit limit, bool is_patient);

/// Lists the sources' tensors in `found`. It needs no version.
std::unique_ptr<operation> make_inventory(subscriber_state& own, promise<int64_t> result,
                                          std::shared_ptr<std::vector<offered_tensor>> found,
                                          time_limit limit);

std::unique_ptr<operation> make_invalidation(subscriber_state& own, promise<int64_t> result);

/// For a caller's arguments.
expected<void> check_sources(const std::vector<publisher_handle>& sources);
expected<void> check_version(std::optional<int64_t> version);

/// Turns what an operation was waiting for into its error.
error too_late(error delay, duration timeout);

/// Counts an operation's failed tries, and says whether another is worthwhile.
class retry_budget {
public:
  bool allows(const error& failure);

private:
  int losses_ = 0;
};

} // namespace shardwire::sync
