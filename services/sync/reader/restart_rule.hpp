#pragma once

/// Each publisher belongs to a *run*. By default that is the job that its launcher started, and the
/// option `run` names another. A subscriber never combines sources of two runs, and a pull from
/// them fails with a plan error. So if publishers in two meshes or two jobs hold one model, give
/// them the same `run`.
///
/// ### When a publisher ends
///
/// A publisher's handle becomes stale when the publisher ends. Pass its successor's handle to
/// `set_sources`. Alternatively, give the publisher a `name` and use a named handle
/// (`publisher_handle::named`, or `PublisherHandle.named`). A pull waits for a named publisher, and
/// follows it through restarts at the same address.
///
/// If the other sources have replicas of everything, a subscriber goes on without a source that it
/// has reached before. It does so at once if the source dies. If the source is frozen, or is known
/// by a named handle, it does so after one pull has timed out.
///
/// ### When a rank restarts
///
/// A restarted rank may publish a number again with different weights, so a number alone does not
/// identify the bytes. A subscriber therefore remembers which publishers its version came from. It
/// also refuses a version that one rank published before another rank's publisher was created, and
/// waits until every rank has published a higher one. This applies to all listed sources, whether
/// or not they are read. Times on different hosts are compared to within a network round trip.
///
/// One exception lets ranks start one after another. Such a version is accepted if all of these
/// hold:
///
/// - It is the very first version of both publishers.
/// - Their launcher has restarted both equally often.
/// - The older publisher had not leased it to anybody before the younger was created.
/// - The younger publisher does not replace one that the subscriber has known.
///
/// With no launcher to count restarts, a restart at that point looks the same as a late start,
/// unless the new attempt has another `run`.
///
/// The rule uses the time at which a version was published, and not the time at which it was
/// computed. Suppose that one rank stalls between its optimizer step and its `publish`, while
/// another restarts and publishes that same number. The two are then combined. Restart all ranks
/// together to avoid this.
///
/// A trainer that resumes from a checkpoint goes back to a lower number. So once all sources have
/// been replaced, `available` ignores a `newer_than` up to the last version that was pulled, and
/// gives the new trainer's newest version.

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

/// Gives the index of a source whose `version` dates from before another's restart, if there is
/// one. The overview has the rule and its exception.
std::optional<size_t> find_outdated(std::span<const version_report> sources, int64_t version,
                                    const last_pull_sources& last);

} // namespace shardwire::sync
