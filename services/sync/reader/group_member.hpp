#pragma once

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
