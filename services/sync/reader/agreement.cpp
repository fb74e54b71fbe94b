#include "shardwire/services/sync/reader/agreement.hpp"

#include "shardwire/base/fail.hpp"

namespace shardwire::sync {
namespace {

/// No lower version can still come of this request.
int64_t earliest_possible(const lease& asked) {
  if (asked.granted)
    return asked.granted->version + (asked.failure ? 1 : 0);
  return asked.parked_after.value_or(no_version) + 1;
}

duration renewal_period(const sync_plan& plan, std::optional<duration> patience) {
  auto period = patience ? *patience / 4 : longest_wait;
  for (const auto& one : plan.shares)
    period = std::min(period, one.from()->about().lease_term / 8);
  return period;
}

bool is_granted(const lease& asked) {
  return asked.granted && !asked.failure;
}

} // namespace

agreement::agreement(std::shared_ptr<sync_plan> plan, terms asked, progress_meter* progress)
    : plan_(std::move(plan)),
      terms_(asked),
      requests_(plan_->shares.size()),
      target_(asked.exactly),
      renewals_(renewal_period(*plan_, asked.patience), [this, progress] { renew_all(progress); }) {
  auto which = target_ ? choice::exactly : choice::newest_from;
  if (!target_ && terms_.seeks_lowest) {
    which = choice::oldest_from;
    target_ = terms_.lowest;
  }
  for (size_t i = 0; i < requests_.size(); ++i)
    ask(i, which, target_.value_or(terms_.lowest));
}

void agreement::ask(size_t share, choice which, int64_t version) {
  // The new request goes first, or the trainer could run past that version in between.
  auto next =
      std::make_unique<lease>(plan_->shares[share].from(), [this, share] { note_change(share); });
  next->ask_for({0, which, version, terms_.held, {}, terms_.leases_held});
  requests_[share] = {std::move(next), version};
}

void agreement::note_change(size_t share) {
  const auto* changed = lease_of(share);
  if (changed == nullptr || changed->failure || (changed->granted && --ungranted_ <= 0))
    changed_.notify();
  else
    changed_.notify_about(requests_.size());
  if (changed != nullptr && changed->failure)
    on_change();
}

future<void> agreement::reach(last_pull_sources& last) {
  if (last.can_restart)
    SHARDWIRE_CO_CHECK(check_runs());
  while (true) {
    SHARDWIRE_CO_TRY(has_agreed, advance(last));
    on_change();
    if (has_agreed) {
      is_leased_everywhere_ = std::ranges::all_of(requests_, [](const auto& one) {
        return one.held->granted && one.held->granted->is_leased;
      });
      co_return {};
    }
    SHARDWIRE_CO_CHECK(check_alive());
    ungranted_ =
        std::ranges::count_if(requests_, [](const auto& one) { return !one.held->granted; });
    // A request that `advance` has just made may have failed at once.
    if (std::ranges::any_of(requests_, [](const auto& one) {
          return one.held->failure && one.held->failure->code != errc::version_gone;
        }))
      continue;
    SHARDWIRE_AWAIT(woken, changed_.wait());
    SHARDWIRE_CO_CHECK(explained(woken, [this] { return delay(); }));
  }
}

expected<bool> agreement::advance(last_pull_sources& last) {
  SHARDWIRE_CHECK(check_answers());
  if (terms_.is_met_already()) // Any answer shows that the source is the same as then.
    return std::all_of(requests_.begin(), requests_.end(),
                       [](const auto& one) { return one.held->granted || one.held->failure; });
  if (!target_)
    choose_target();
  else if (!terms_.exactly)
    chase();
  if (!target_ || !std::all_of(requests_.begin(), requests_.end(),
                               [](const auto& one) { return is_granted(*one.held); }))
    return false;
  return check_restarts(last);
}

/// Sources that this rank does not read count too, since the generator's other ranks read them.
expected<void> agreement::check_runs() const {
  // A publisher that knows no run may belong to any trainer's, but never to a checkpoint's.
  bool has_checkpoint = std::ranges::any_of(
      plan_->live, [](const auto& one) { return one->is_ready() && one->about().is_in_files; });
  const source* first = nullptr;
  for (const auto& one : plan_->live) {
    const auto& run = one->about().run;
    if ((run.name.empty() && !has_checkpoint) || !one->is_ready())
      continue;
    if (first != nullptr && first->about().run.name != run.name)
      return unexpected{one->blame(make_failure(
          errc::plan,
          "it belongs to {}, and {} to {}; pass the handles of one run, or give these publishers "
          "the same `run` if they do hold one model",
          to_string(run), to_string(first->handle().owner), to_string(first->about().run)))};
    first = one.get();
  }
  return {};
}

expected<void> agreement::check_answers() {
  for (size_t i = 0; i < requests_.size(); ++i) {
    const auto& asked = *requests_[i].held;
    if (asked.granted && asked.granted->catalog_id != plan_->shares[i].catalog_id()) {
      // A trainer's ranks change together, and finding that out one by one would use up the tries.
      for (const auto& one : requests_)
        one.held->to().mark_outdated();
      return unexpected{asked.to().blame(
          {errc::stale_handle,
           "the publisher's tensors keep changing shape; pull again once they stay the same"})};
    }
    if (asked.failure &&
        (asked.failure->code != errc::version_gone || (terms_.exactly && !terms_.is_met_already())))
      return unexpected{*asked.failure};
  }
  return {};
}

void agreement::choose_target() {
  std::optional<std::vector<int64_t>> common;
  auto lowest = terms_.lowest;
  auto highest = lowest;
  bool has_all = true;
  for (const auto& [asked, from] : requests_) {
    highest = std::max(highest, earliest_possible(*asked));
    if (!is_granted(*asked)) {
      lowest = std::max(lowest, earliest_possible(*asked));
      has_all = false;
      continue;
    }
    const auto& offered = asked->granted->offered;
    if (!common)
      common = offered;
    std::erase_if(*common, [&](int64_t version) {
      return !std::binary_search(offered.begin(), offered.end(), version);
    });
  }
  bool is_hopeless = common && (common->empty() || common->back() < lowest);
  if (is_hopeless || std::any_of(requests_.begin(), requests_.end(),
                                 [](const auto& one) { return one.held->failure.has_value(); }))
    target_ = highest;
  else if (has_all)
    target_ = common->back();
  for (size_t i = 0; target_ && i < requests_.size(); ++i)
    if (const auto& asked = *requests_[i].held;
        !is_granted(asked) || asked.granted->version != *target_)
      ask(i, choice::oldest_from, *target_);
}

void agreement::chase() {
  for (const auto& one : requests_)
    target_ = std::max(*target_, earliest_possible(*one.held));
  for (size_t i = 0; i < requests_.size(); ++i) {
    const auto& [asked, from] = requests_[i];
    if (asked->failure)
      setback_ = asked->failure;
    // A request that waits for its source's next version needs no change if that can be the one.
    bool is_fine = asked->granted ? is_granted(*asked) && asked->granted->version == *target_
                                  : std::max(from, earliest_possible(*asked)) == *target_;
    if (!is_fine)
      ask(i, choice::oldest_from, *target_);
  }
}

expected<bool> agreement::check_restarts(last_pull_sources& last) {
  // Sources that this rank does not read count too, since the generator's other ranks read them.
  std::unordered_map<const source*, const grant*> grants;
  for (const auto& [asked, from] : requests_)
    grants[&asked->to()] = &*asked->granted;
  std::vector<version_report> sources;
  // A checkpoint has the same weights whenever it is opened, so it knows no restarts.
  auto trainers = plan_->listed;
  std::erase_if(trainers, [](const auto& one) { return one->about().is_in_files; });
  sources.reserve(trainers.size());
  for (const auto& one : trainers)
    sources.push_back(one->report_on(*target_, grants[one.get()]));
  if (auto outdated = find_outdated(sources, *target_, last)) {
    setback_ = trainers[*outdated]->blame(
        make_failure(errc::version_gone,
                     "it published version {} before another source was restarted; publish a "
                     "higher version on every rank",
                     *target_));
    if (terms_.exactly)
      return unexpected{*setback_};
    ++*target_;
    chase();
    return false;
  }
  last = {{}, *target_, last.can_restart};
  for (const auto& one : sources)
    last.ids.push_back(one.id);
  std::sort(last.ids.begin(), last.ids.end());
  return true;
}

void agreement::renew_all(progress_meter* progress) {
  auto moved = progress != nullptr ? progress->last_progress() : now();
  for (const auto& one : requests_)
    if (one.held && (one.held->granted || terms_.patience))
      one.held->renew_after(moved);
  if (terms_.patience)
    changed_.notify();
}

int64_t agreement::lowest_possible() const {
  auto lowest = target_.value_or(terms_.lowest);
  for (const auto& one : requests_)
    if (!target_ && !is_granted(*one.held))
      lowest = std::max(lowest, earliest_possible(*one.held));
  return lowest;
}

expected<void> agreement::check_alive() const {
  for (const auto& [asked, from] : requests_)
    if (terms_.patience && !asked->failure && now() > asked->last_heard + *terms_.patience)
      return unexpected{too_late(
          asked->to().blame({errc::deadline, "it has stopped answering; check that it is running"}),
          *terms_.patience)};
  return {};
}

error agreement::delay() const {
  auto laggard = std::find_if(requests_.begin(), requests_.end(),
                              [](const auto& one) { return one.held && !one.held->granted; });
  if (laggard == requests_.end())
    return overdue;
  const auto& asked = *laggard->held;
  auto result = asked.to().blame(
      asked.parked_after
          ? make_failure(errc::deadline, "it has not published version {}{}; publish on every rank",
                         std::max(laggard->from, earliest_possible(asked)),
                         terms_.exactly ? "" : " or a later one")
          : error{errc::deadline, "it has not answered; check that it is running"});
  if (setback_)
    result.cause += fmt::format(" (earlier, {})", to_string(*setback_));
  return result;
}

} // namespace shardwire::sync
