#pragma once

#include "shardwire/services/sync/reader/subscriber_state.hpp"

namespace shardwire::sync {

/// Runs a subscriber's hook, if it has one. It digests what the hook may change before and after,
/// since those weights could otherwise never be proved again.
class hook_run {
public:
  /// It adds the digests to `filled`, which must outlive it.
  hook_run(subscriber_state& own, subscriber_state::content& filled);

  /// False until it has ended and memory is quiet.
  expected<bool> advance();

private:
  future<void> start_hook();
  own_digests digest_hooked() const;

  subscriber_state& own_;
  subscriber_state::content& filled_;
  std::optional<own_digests> before_;
  std::optional<future<void>> hook_;
  std::optional<own_digests> after_;
};

} // namespace shardwire::sync
