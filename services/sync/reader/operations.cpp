#include "shardwire/services/sync/reader/operations.hpp"

#include "shardwire/services/sync/reader/agreement.hpp"
#include "shardwire/services/sync/reader/hook_run.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/transport/device/background_copy.hpp"

namespace shardwire::sync {
namespace {

/// Once it has begun it runs to its end, since half a commit helps nobody.
class commit final : public operation {
public:
  commit(subscriber_state& own, promise<int64_t> result)
      : own_(own), result_(std::move(result)), staged_(std::exchange(own.staged, {})) {}

  bool advance() override {
    auto done = apply();
    if (done && !*done)
      return false;
    if (staged_)
      done ? own_.hold(*staged_) : own_.hold_nothing();
    result_.set(done.map([&](bool) { return staged_->version; }));
    return true;
  }

  void abort(const error&) override {}

private:
  expected<bool> apply() {
    if (!staged_)
      return fail(errc::invalid_argument, "nothing is staged; wait for stage to succeed first");
    if (auto intact = check_kept(); !intact || !*intact || !staged_->fetched)
      return intact;
    if (!copy_) {
      own_.hold({});
      std::vector<conversion> work;
      for (size_t i = 0; i < staged_->fetched->size(); ++i)
        if ((*staged_->fetched)[i])
          work.push_back({own_.shadow->memory().views[i], own_.live.memory().views[i]});
      copy_ = own_.box.watch(convert_in_background(own_.box.transfers(), std::move(work)));
    }
    if (!copy_->done())
      return false;
    SHARDWIRE_CHECK(copy_->get());
    if (!hook_)
      hook_.emplace(own_, *staged_);
    return hook_->advance();
  }

  /// What the stage did not fetch was proved then, and the application has run since.
  expected<bool> check_kept() {
    if (copy_)
      return true;
    const auto& wanted = own_.wanted.contents;
    if (!kept_) {
      auto which = staged_->fetched.value_or(buffer_mask(own_.hooked.size()));
      which.flip();
      kept_.emplace(own_.box, wanted, own_.live.memory(), which);
    }
    if (!kept_->done())
      return false;
    SHARDWIRE_TRY(found, kept_->get());
    buffer_mask differing(own_.hooked.size());
    for (auto [entry, value] : found)
      if (value != staged_->digests.at(entry))
        differing[wanted.entries[entry].buffer] = true;
    if (auto names = names_of_buffers(wanted, differing); !names.empty())
      return unexpected{mismatch_of(
          std::move(names),
          "it was not staged, since it had the right values, and has changed since; stage again")};
    return true;
  }

  subscriber_state& own_;
  promise<int64_t> result_;
  std::optional<subscriber_state::staged_content> staged_;
  std::optional<own_digests> kept_;
  std::optional<future<void>> copy_;
  std::optional<hook_run> hook_;
};

/// It takes leases for a moment, since only they bring ranks that have drifted to one version.
class lookout final : public operation {
public:
  lookout(subscriber_state& own, promise<int64_t> result, int64_t lowest, time_limit limit,
          bool is_patient)
      : own_(own),
        result_(std::move(result)),
        lowest_(lowest),
        limit_(limit),
        is_patient_(is_patient) {
    own.sources.retry();
  }

  bool advance() override {
    if (is_patient_ && leases_)
      limit_.deadline = now() + limit_.timeout;
    if (!failure_ && own_.box.is_due(limit_.deadline))
      abort(too_late(leases_ ? leases_->delay() : own_.sources.delay(), limit_.timeout));
    auto done = failure_ ? unexpected{*failure_} : look();
    if (done && !*done)
      return false;
    auto outcome = done.map([&](bool) { return leases_->version(); });
    leases_.reset();
    result_.set(std::move(outcome));
    return true;
  }

  void abort(const error& reason) override { failure_ = failure_.value_or(reason); }

private:
  expected<bool> look() {
    if (leases_ && own_.sources.has_replaced(leases_->plan()))
      leases_.reset();
    if (!leases_) {
      SHARDWIRE_TRY(plan, own_.sources.current());
      if (!plan)
        return false;
      if (std::exchange(last_plan_, plan).lock() != plan)
        retries_ = {};
      // A trainer that resumes from a checkpoint goes back to a lower number.
      bool has_resumed = own_.is_of_former_trainer(lowest_ - 1, *plan);
      leases_.emplace(plan, agreement::terms{.lowest = has_resumed ? 0 : lowest_});
    }
    auto done = leases_->advance(own_.last_combined);
    leases_->keep_leases(now());
    if (done == false && is_patient_)
      if (auto alive = leases_->check_alive(limit_.timeout); !alive)
        return unexpected{too_late(alive.error(), limit_.timeout)};
    if (done || !retries_.allows(done.error()))
      return done;
    leases_.reset();
    return look();
  }

  subscriber_state& own_;
  promise<int64_t> result_;
  int64_t lowest_;
  time_limit limit_;
  bool is_patient_;
  std::weak_ptr<sync_plan> last_plan_;
  retry_budget retries_;
  std::optional<agreement> leases_;
  std::optional<error> failure_;
};

class inventory final : public operation {
public:
  inventory(subscriber_state& own, promise<int64_t> result,
            std::shared_ptr<std::vector<offered_tensor>> found, time_limit limit)
      : own_(own), result_(std::move(result)), found_(std::move(found)), limit_(limit) {}

  bool advance() override {
    if (own_.box.is_due(limit_.deadline))
      abort(too_late(own_.sources.delay(), limit_.timeout));
    auto plan = failure_ ? unexpected{*failure_} : own_.sources.current();
    if (plan && !*plan)
      return false;
    result_.set(plan.map([this](const auto& made) { return list(*made); }));
    return true;
  }

  void abort(const error& reason) override { failure_ = failure_.value_or(reason); }

private:
  int64_t list(const sync_plan& plan) {
    *found_ = tensors_in(catalogs_of(plan.listed));
    return std::ssize(*found_);
  }

  subscriber_state& own_;
  promise<int64_t> result_;
  std::shared_ptr<std::vector<offered_tensor>> found_;
  time_limit limit_;
  std::optional<error> failure_;
};

class invalidation final : public operation {
public:
  invalidation(subscriber_state& own, promise<int64_t> result)
      : own_(own), result_(std::move(result)), released_(own.release_weights()) {
    own.hold_nothing();
  }

  bool advance() override {
    if (!released_.done() || !own_.relay.is_quiet())
      return false;
    result_.set(no_version);
    return true;
  }

  void abort(const error&) override {}

private:
  subscriber_state& own_;
  promise<int64_t> result_;
  future<void> released_;
};

} // namespace

std::unique_ptr<operation> make_commit(subscriber_state& own, promise<int64_t> result) {
  return std::make_unique<commit>(own, std::move(result));
}

std::unique_ptr<operation> make_lookout(subscriber_state& own, promise<int64_t> result,
                                        int64_t lowest, time_limit limit, bool is_patient) {
  return std::make_unique<lookout>(own, std::move(result), lowest, limit, is_patient);
}

std::unique_ptr<operation> make_inventory(subscriber_state& own, promise<int64_t> result,
                                          std::shared_ptr<std::vector<offered_tensor>> found,
                                          time_limit limit) {
  return std::make_unique<inventory>(own, std::move(result), std::move(found), limit);
}

std::unique_ptr<operation> make_invalidation(subscriber_state& own, promise<int64_t> result) {
  return std::make_unique<invalidation>(own, std::move(result));
}

expected<void> check_sources(const std::vector<publisher_handle>& sources) {
  if (sources.empty())
    return fail(errc::invalid_argument, "there is no source; pass the publishers' handles");
  for (auto one = sources.begin(); one != sources.end(); ++one) {
    if (one->owner.endpoints.empty() || (one->id == 0 && one->name.empty()))
      return fail(errc::invalid_argument, "source {} is an empty handle; take one from a publisher",
                  one - sources.begin());
    if (auto same = std::find(sources.begin(), one, *one); same != one)
      return fail(errc::invalid_argument, "sources {} and {} are the same; list each rank once",
                  same - sources.begin(), one - sources.begin());
  }
  return {};
}

expected<void> check_version(std::optional<int64_t> version) {
  if (version && *version < 0)
    return fail(errc::invalid_argument, "version {} is negative; name none for the newest",
                *version);
  return {};
}

error too_late(error delay, duration timeout) {
  delay.code = errc::deadline;
  delay.cause = fmt::format("no result after {:g} s: {}",
                            std::chrono::duration<double>{timeout}.count(), delay.cause);
  return delay;
}

bool retry_budget::allows(const error& failure) {
  // The sources decide whether a loss is final. This only ends one that they never notice.
  constexpr int most_losses = 8;
  return (failure.code == errc::peer_lost || failure.code == errc::stale_handle) &&
         ++losses_ <= most_losses;
}

} // namespace shardwire::sync
