#pragma once

#include <optional>
#include <span>
#include <vector>

#include "shardwire/base/async/clock.hpp"

namespace shardwire::sync {

/// What one publisher says about a version, on the reader's clock.
struct version_report {
  uint64_t id = 0;
  moment born;
  std::optional<int64_t> first_version;
  std::optional<moment> first_served;
  moment published = moment::max(); ///< Unless it had not yet.
  int64_t restarts = 0;             ///< Of its process, as its launcher counts them.
};

/// The last version that a reader took, and the sources that it listed then.
struct last_pull_sources {
  std::vector<uint64_t> ids; ///< Sorted.
  int64_t version = 0;
  bool can_restart = true; ///< False for sources that are made for one pull.
};

/// A restarted rank publishes numbers again, with other weights. This gives the index of a source
/// whose `version` dates from before another's restart, if there is one.
///
/// A source that is younger than that counts as restarted, unless it can pass for a late starter:
/// their launcher has restarted both equally often, this is the first version of both, the older
/// one had served nobody, and the younger one replaces no source of this reader's.
std::optional<size_t> find_outdated(std::span<const version_report> sources, int64_t version,
                                    const last_pull_sources& last);

} // namespace shardwire::sync
