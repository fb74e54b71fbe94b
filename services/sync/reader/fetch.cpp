#include "shardwire/services/sync/reader/attempt.hpp"
#include "shardwire/services/sync/reader/group_member.hpp"
#include "shardwire/services/sync/reader/hook_run.hpp"
#include "shardwire/services/sync/reader/operations.hpp"
#include "shardwire/base/fail.hpp"

namespace shardwire::sync {
namespace {

class fetch final : public operation {
public:
  fetch(subscriber_state& own, promise<int64_t> result, bool is_staging,
        std::optional<int64_t> version, time_limit limit)
      : own_(own),
        result_(std::move(result)),
        timeout_(limit.timeout),
        state_{is_staging, version, limit.deadline, own.held, buffer_mask(own.hooked.size())},
        plans_before_(own.sources.plans_made()),
        same_pages_(own.live.has_same_pages(own.box.transfers())) {
    own.staged.reset();
    own.sources.retry();
    if (own.options.group)
      group_.emplace(*own.options.group, is_staging);
    if (!same_pages_->done())
      own.box.watch(*same_pages_);
  }

  bool advance() override {
    auto done = hook_ ? true : get_bytes();
    if (done && *done && !hook_)
      accept();
    if (done && *done && hook_)
      done = hook_->advance();
    if (done && !*done)
      return false;
    // The sources' shapes have changed, and the caller may come back with other destinations.
    if (group_ && !done && done.error().code == errc::plan)
      group_->start_again();
    group_.reset();
    if (done)
      own_.note_taken(filled_->outcome);
    if (!state_.is_staging)
      done ? own_.hold(filled_->outcome) : own_.hold_nothing();
    if (!done && std::ranges::find(state_.touched, true) != state_.touched.end())
      done.error().cause += " (the weights may be partly overwritten, and hold no version)";
    if (!done && done.error().code != errc::cancelled)
      ++own_.failed_pulls;
    state_.report.plans = own_.sources.plans_made() - plans_before_;
    {
      std::lock_guard lock{own_.board->mutex};
      own_.board->last_pull = state_.report;
    }
    result_.set(done.map([&](bool) { return filled_->outcome.version; }));
    return true;
  }

  void abort(const error& reason) override {
    failure_ = failure_.value_or(reason);
    if (attempt_)
      attempt_->abort(reason);
  }

private:
  /// What a successful attempt has left in memory.
  struct filling {
    subscriber_state::content outcome;
    std::optional<buffer_mask> fetched; ///< Empty if the weights held the version already.
  };

  expected<bool> get_bytes() {
    if (!failure_ && own_.box.is_due(state_.deadline)) {
      abort(lateness());
      own_.sources.do_without_silent_ones();
    }
    while (true) {
      if (group_ && !failure_ && !group_->is_done())
        follow_group();
      if (!attempt_) {
        if (failure_)
          return unexpected{*failure_};
        if (filled_)
          return !group_ || group_->is_done();
        if (auto started = start_attempt(); !started || !*started)
          return started;
      }
      auto done = attempt_->advance();
      if (done && !*done) {
        if (group_)
          group_->report(attempt_->lowest_possible(), false);
        return false;
      }
      if (done)
        note_filled();
      else
        note_setback(done.error());
      attempt_.reset();
    }
  }

  void note_filled() {
    filled_ = {attempt_->outcome(),
               attempt_->was_held() ? std::nullopt : std::optional{attempt_->fetched()}};
    if (group_)
      group_->report(filled_->outcome.version, true);
  }

  void note_setback(const error& reason) {
    setback_ = reason;
    if (reason.code == errc::version_gone ? state_.version.has_value() : !retries_.allows(reason))
      failure_ = failure_.value_or(reason);
  }

  /// Gives up what this rank has, or is fetching, if the other ranks cannot get that version.
  void follow_group() {
    // Once the reading has begun, a source that this rank has finished with may end.
    bool has_begun = has_met_ && (attempt_ || filled_) && !own_.sources.has_replaced(*plan_);
    auto plan = has_begun ? expected<std::shared_ptr<sync_plan>>{plan_} : own_.sources.current();
    if (plan && !*plan)
      return;
    auto has_met = plan ? group_->advance(**plan) : unexpected{plan.error()};
    if (!has_met)
      return abort(has_met.error());
    has_met_ = *has_met;
    state_.group_version = group_->version();
    if (state_.version && group_->version() > *state_.version)
      return abort(
          make_failure(errc::invalid_argument,
                       "this rank names version {}, and another can only get {} or a later "
                       "one; name the same version on every rank, or none",
                       *state_.version, group_->version()));
    if (filled_ && (!has_met_ || filled_->outcome.version < group_->version()))
      filled_.reset();
    if (attempt_ && !has_met_)
      attempt_->abort({errc::peer_lost, "the link to the generator's other ranks was lost"});
    else if (attempt_ && attempt_->lowest_possible() < group_->version())
      attempt_->abort({errc::version_gone, "another rank could only get a later version"});
  }

  expected<bool> start_attempt() {
    if (same_pages_) {
      if (!same_pages_->done())
        return false;
      SHARDWIRE_TRY(is_same, same_pages_->get());
      same_pages_.reset();
      if (!is_same)
        static_cast<void>(own_.release_weights());
    }
    SHARDWIRE_TRY(plan, own_.sources.current());
    if (!plan || (group_ && !has_met_))
      return false;
    if (state_.is_staging && !own_.shadow) {
      SHARDWIRE_TRY(made, own_.live.make_shadow());
      own_.shadow = std::move(made);
    }
    auto& area = state_.is_staging ? *own_.shadow : own_.live;
    // Before any lease is taken, since registering can take long.
    if (plan->meeting_point && !area.expose(own_.box, own_.wanted))
      return false;
    // A first pull that a relay serves would otherwise leave this to a later one.
    if (plan->meeting_point &&
        std::any_of(plan->shares.begin(), plan->shares.end(), std::mem_fn(&source_plan::packs_any)))
      if (auto prepared = own_.landing.prepare(area.memory()); !prepared || !*prepared)
        return prepared;
    state_.report.moved.useful_bytes = state_.report.packed_bytes = 0;
    plan_ = plan;
    attempt_.emplace(own_, state_, area, plan);
    return true;
  }

  void accept() {
    if (state_.is_staging)
      own_.staged = {filled_->outcome, filled_->fetched};
    else if (filled_->fetched)
      hook_.emplace(own_, filled_->outcome);
  }

  error lateness() const {
    bool waits_for_group = group_ && (filled_ || !has_met_) && own_.sources.has_plan();
    auto delay = attempt_          ? attempt_->delay()
                 : waits_for_group ? group_->delay()
                                   : own_.sources.delay();
    if (setback_)
      delay.cause += fmt::format(" (in an earlier try, {})", to_string(*setback_));
    return too_late(std::move(delay), timeout_);
  }

  subscriber_state& own_;
  promise<int64_t> result_;
  duration timeout_;
  fetch_state state_;
  int64_t plans_before_;
  std::optional<future<bool>> same_pages_;
  retry_budget retries_;
  std::optional<group_member> group_;
  bool has_met_ = false;
  std::shared_ptr<sync_plan> plan_; ///< Of the last attempt.
  std::optional<attempt> attempt_;
  std::optional<error> setback_;
  std::optional<error> failure_;
  std::optional<filling> filled_;
  std::optional<hook_run> hook_;
};

} // namespace

std::unique_ptr<operation> make_fetch(subscriber_state& own, promise<int64_t> result,
                                      bool is_staging, std::optional<int64_t> version,
                                      time_limit limit) {
  return std::make_unique<fetch>(own, std::move(result), is_staging, version, limit);
}

} // namespace shardwire::sync
