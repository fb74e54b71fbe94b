#pragma once

#include "shardwire/services/sync/reader/lease.hpp"
#include "shardwire/services/sync/reader/restart_rule.hpp"
#include "shardwire/services/sync/reader/source_set.hpp"
#include "shardwire/services/sync/reader/time_limit.hpp"

namespace shardwire::sync {

/// Takes leases on one version at every needed source, and holds and renews them until it is
/// destroyed. It lives in the reader's actor.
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
    /// If set, every source has to answer now and then, and one that is silent for so long fails
    /// it.
    std::optional<duration> patience;
    bool leases_held = true; ///< As in `want`.

    bool is_met_already() const { return exactly == held && is_intact; }
  };

  /// Leases are renewed only while `progress`, if there is one, shows that the reader is not stuck.
  agreement(std::shared_ptr<sync_plan> plan, terms asked, progress_meter* progress = nullptr);

  /// Done when all agree. Records the outcome in `last`.
  future<void> reach(last_pull_sources& last);

  /// Runs when `lowest_possible` may have risen, and when a lease has failed.
  task on_change = [] {};

  sync_plan& plan() const { return *plan_; }
  int64_t version() const { return *target_; }

  /// No lower version can come of this.
  int64_t lowest_possible() const;

  /// For each share. It is empty once released, and not granted if the version is held and gone.
  lease* lease_of(size_t share) const { return requests_[share].held.get(); }
  bool is_leased_everywhere() const { return is_leased_everywhere_; }
  /// Quantised tensors depend on other sources too.
  bool can_read(size_t share) const {
    return plan_->quantising ? is_leased_everywhere_ : lease_of(share)->granted.has_value();
  }
  void release(size_t share) { requests_[share].held.reset(); }

private:
  struct open_request {
    std::unique_ptr<lease> held;
    int64_t from = 0;
  };

  /// False until all agree.
  expected<bool> advance(last_pull_sources& last);

  void note_change(size_t share);
  void renew_all(progress_meter* progress);
  expected<void> check_alive() const;
  error delay() const;
  void ask(size_t share, choice which, int64_t version);
  expected<void> check_runs() const;
  expected<void> check_answers();
  void choose_target();
  void chase();
  expected<bool> check_restarts(last_pull_sources& last);

  std::shared_ptr<sync_plan> plan_;
  terms terms_;
  condition changed_;
  int64_t ungranted_ = 0; ///< At least so many, since `advance` last counted.
  std::vector<open_request> requests_;
  std::optional<int64_t> target_; ///< Once set, it only rises.
  std::optional<error> setback_;
  bool is_leased_everywhere_ = false; ///< When all agreed.
  ticker renewals_;
};

} // namespace shardwire::sync
