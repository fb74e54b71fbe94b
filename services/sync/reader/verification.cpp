#include "shardwire/services/sync/reader/operations.hpp"
#include "shardwire/base/fail.hpp"

namespace shardwire::sync {
namespace {

/// For `subscriber::verify`. It leases the held version, and has both sides digest it.
class verification final : public operation {
public:
  verification(subscriber_state& own, promise<int64_t> result, time_limit limit)
      : own_(own), result_(std::move(result)), limit_(limit), version_(own.held.version) {
    own.sources.retry();
  }

  bool advance() override {
    if (!failure_ && own_.box.is_due(limit_.deadline))
      abort(too_late(delay(), limit_.timeout));
    auto done = failure_ ? false : compare();
    if (!done)
      abort(done.error());
    if (failure_ ? proof_ && !proof_->is_quiet() : !*done)
      return false;
    proof_.reset();
    leases_.reset();
    result_.set(failure_ ? unexpected{*failure_} : expected<int64_t>{version_});
    return true;
  }

  void abort(const error& reason) override {
    failure_ = failure_.value_or(reason);
    if (proof_)
      proof_->cancel(reason);
  }

private:
  expected<bool> compare() {
    if (version_ == no_version)
      return fail(errc::invalid_argument, "the weights hold no version; pull one first");
    if (!proof_)
      if (auto started = start(); !started || !*started)
        return started;
    leases_->keep_leases(now());
    SHARDWIRE_TRY(verdict, proof_->advance());
    if (!verdict)
      return false;
    if (auto names = names_of_buffers(own_.wanted.contents, verdict->differing); !names.empty()) {
      own_.hold_nothing();
      return unexpected{mismatch_of(
          std::move(names),
          fmt::format("it differs from the sources' version {}; pull again, and find what writes "
                      "to it",
                      version_))};
    }
    own_.held.digests = std::move(verdict->proved);
    return true;
  }

  expected<bool> start() {
    if (!leases_) {
      SHARDWIRE_TRY(plan, own_.sources.current());
      if (!plan)
        return false;
      // A plan without a replica that has died still reads the same version.
      if (!std::ranges::includes(own_.held.plan->live_ids, plan->live_ids))
        return fail(errc::version_gone,
                    "version {} came from sources that have since been replaced; pull again",
                    version_);
      leases_.emplace(plan, agreement::terms{.exactly = version_, .held = version_});
    }
    if (auto answered = leases_->advance(own_.last_combined); !answered || !*answered)
      return answered;
    bool is_offered = true;
    for (size_t i = 0; i < leases_->plan().shares.size(); ++i)
      is_offered = is_offered && leases_->lease(i)->granted;
    // Digests from an earlier proof stand in for a version that has passed.
    proof_.emplace(own_.box, own_.wanted.contents, own_.live.memory(), *leases_,
                   proof::terms{buffer_mask(own_.hooked.size(), true),
                                is_offered ? entry_digests{} : own_.held.digests,
                                own_.held.hook_effects, true});
    return true;
  }

  error delay() const {
    if (!proof_)
      return leases_ ? leases_->delay() : own_.sources.delay();
    return proof_->delay();
  }

  subscriber_state& own_;
  promise<int64_t> result_;
  time_limit limit_;
  int64_t version_;
  std::optional<agreement> leases_;
  std::optional<proof> proof_;
  std::optional<error> failure_;
};

} // namespace

std::unique_ptr<operation> make_verification(subscriber_state& own, promise<int64_t> result,
                                             time_limit limit) {
  return std::make_unique<verification>(own, std::move(result), limit);
}

} // namespace shardwire::sync
