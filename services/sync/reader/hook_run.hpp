#pragma once

#include "shardwire/services/sync/reader/subscriber_state.hpp"

namespace shardwire::sync {

/// Runs a subscriber's hook, if it has one. It digests what the hook may change before and after,
/// and adds that to `filled`, since those weights could otherwise never be proved again.
///
/// Nothing can stop a hook. So cancelling waits for it, but a deadline leaves it running, and later
/// operations wait for `subscriber_state::last_hook`.
future<void> run_hook(subscriber_state& own, subscriber_state::content& filled);

/// The error for an operation that a hook has held up for too long.
error hook_is_late();

} // namespace shardwire::sync
