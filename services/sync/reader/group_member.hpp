#pragma once

/// The ranks of one generator must all hold the same version. To ensure that, give each rank's
/// subscriber a `group`, which has the generator's name, the rank's number and the number of ranks.
/// Every rank then calls `pull`, or every rank calls `stage`, and either all get the same version
/// or all fail. A pull writes nothing until every rank has called it.
///
/// The ranks agree through one of the publishers, so they need no connection to each other, but
/// they must all list the same sources. Each generator that reads those sources needs a name of its
/// own.
///
/// Each rank's hook runs after the ranks have agreed, so a hook that fails fails only its own rank.
/// `available`, `commit` and `verify` also concern only the rank that calls them.

// Each rank reports the lowest version that it can still get. The ranks read without waiting for
// each other, and one that is behind the highest report starts again at that version. The pull ends
// when all have filled the same version. A rank reports a version as soon as it knows that no lower
// one can come. If it waited until it held a lease, one rank's lease could keep the trainer from
// publishing the version that another rank waits for.

#include "shardwire/services/sync/reader/lease.hpp"
#include "shardwire/services/sync/reader/source_set.hpp"
#include "shardwire/services/sync/subscriber.hpp"

namespace shardwire::sync {

/// One rank's part in one pull that all the ranks of a generator make together. They meet at the
/// publisher that a hash of the group's name picks. Destroying this before the end fails them all.
class group_member {
public:
  /// Pulls meet only pulls, and stages only stages.
  /// `changed` hears of the other ranks' news.
  group_member(const subscriber_group& group, bool is_staging, condition& changed);

  /// False until every rank has come. After a lost link it begins again, at another publisher if
  /// that one has died.
  expected<bool> advance(const sync_plan& plan);

  /// No rank can get a lower version.
  int64_t version() const { return news().version; }

  /// Whether every rank has filled that version.
  bool is_done() const { return news().is_filled; }

  void report(int64_t version, bool is_filled);

  /// Leaves so that the other ranks wait for this one's next call, and do not fail.
  void start_again();

  /// What it is waiting for.
  error delay() const;

private:
  group_state news() const;

  group_progress said_;
  std::string shown_name_;
  condition& changed_;
  std::optional<lease> meeting_;
};

} // namespace shardwire::sync
