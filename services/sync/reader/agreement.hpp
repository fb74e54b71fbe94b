#pragma once

#include "shardwire/services/sync/reader/restart_rule.hpp"
#include "shardwire/services/sync/reader/source_set.hpp"

namespace shardwire::sync {

/// Takes leases on one version at every needed source, and holds them until it is destroyed.
///
/// It first asks each for its newest. If what they offer has no version in common, it holds the
/// highest that it has seen, lets go of lower ones, and waits for the laggards.
class agreement {
public:
  struct terms {
    std::optional<int64_t> exactly;
    int64_t lowest = 0;
    int64_t held = no_version; ///< From these very sources.
    bool is_intact = true;     ///< Whether nothing of `held` has been overwritten.
    bool seeks_lowest = false; ///< Whether to take the first version from `lowest`, not the newest.

    bool is_met_already() const { return exactly == held && is_intact; }
  };

  agreement(std::shared_ptr<sync_plan> plan, terms asked);

  /// False until all agree. Records the outcome in `last`.
  expected<bool> advance(last_pull_sources& last);

  sync_plan& plan() const { return *plan_; }
  int64_t version() const { return *target_; }

  /// No lower version can come of this.
  int64_t lowest_possible() const;

  /// For each share. It is empty once released, and not granted if the version is held and gone.
  ticket* lease(size_t share) const { return requests_[share].lease.get(); }
  void release(size_t share) { requests_[share].lease.reset(); }

  void keep_leases(moment progress) const;

  /// Has every source answer now and then, and fails once one has been silent for that long.
  expected<void> check_alive(duration patience) const;

  /// What `advance` is waiting for.
  error delay() const;

private:
  struct open_request {
    std::unique_ptr<ticket> lease;
    int64_t from = 0;
  };

  void ask(size_t share, choice which, int64_t version);
  expected<void> check_runs() const;
  expected<void> check_answers();
  void choose_target();
  void chase();
  expected<bool> check_restarts(last_pull_sources& last);

  std::shared_ptr<sync_plan> plan_;
  terms terms_;
  std::vector<open_request> requests_;
  std::optional<int64_t> target_; ///< Once set, it only rises.
  std::optional<error> setback_;
  bool has_checked_runs_ = false;
};

} // namespace shardwire::sync
