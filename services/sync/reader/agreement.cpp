#include "shardwire/services/sync/reader/agreement.hpp"

#include "shardwire/base/fail.hpp"

namespace shardwire::sync {
namespace {

/// No lower version can still come of this request.
int64_t earliest_possible(const ticket& lease) {
  if (lease.granted)
    return lease.granted->version + (lease.failure ? 1 : 0);
  return lease.parked_after.value_or(no_version) + 1;
}

bool is_granted(const ticket& lease) {
  return lease.granted && !lease.failure;
}

} // namespace

agreement::agreement(std::shared_ptr<sync_plan> plan, terms asked)
    : plan_(std::move(plan)),
      terms_(asked),
      requests_(plan_->shares.size()),
      target_(asked.exactly) {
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
  auto lease = std::make_unique<ticket>(plan_->shares[share].from());
  lease->send(want{0, which, version, terms_.held});
  requests_[share] = {std::move(lease), version};
}

expected<bool> agreement::advance(last_pull_sources& last) {
  if (last.can_restart && !std::exchange(has_checked_runs_, true))
    SHARDWIRE_CHECK(check_runs());
  SHARDWIRE_CHECK(check_answers());
  if (terms_.is_met_already()) // Any answer shows that the source is the same as then.
    return std::all_of(requests_.begin(), requests_.end(),
                       [](const auto& one) { return one.lease->granted || one.lease->failure; });
  if (!target_)
    choose_target();
  else if (!terms_.exactly)
    chase();
  if (!target_ || !std::all_of(requests_.begin(), requests_.end(),
                               [](const auto& one) { return is_granted(*one.lease); }))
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
    const auto& lease = *requests_[i].lease;
    if (lease.granted && lease.granted->catalog_id != plan_->shares[i].catalog_id()) {
      // A trainer's ranks change together, and finding that out one by one would use up the tries.
      for (const auto& one : requests_)
        one.lease->to().mark_outdated();
      return unexpected{lease.to().blame(
          {errc::stale_handle,
           "its tensors keep changing shape; pull again once they stay the same"})};
    }
    if (lease.failure &&
        (lease.failure->code != errc::version_gone || (terms_.exactly && !terms_.is_met_already())))
      return unexpected{*lease.failure};
  }
  return {};
}

void agreement::choose_target() {
  std::optional<std::vector<int64_t>> common;
  auto lowest = terms_.lowest;
  auto highest = lowest;
  bool has_all = true;
  for (const auto& [lease, from] : requests_) {
    highest = std::max(highest, earliest_possible(*lease));
    if (!is_granted(*lease)) {
      lowest = std::max(lowest, earliest_possible(*lease));
      has_all = false;
      continue;
    }
    const auto& offered = lease->granted->offered;
    if (!common)
      common = offered;
    std::erase_if(*common, [&](int64_t version) {
      return !std::binary_search(offered.begin(), offered.end(), version);
    });
  }
  bool is_hopeless = common && (common->empty() || common->back() < lowest);
  if (is_hopeless || std::any_of(requests_.begin(), requests_.end(),
                                 [](const auto& one) { return one.lease->failure.has_value(); }))
    target_ = highest;
  else if (has_all)
    target_ = common->back();
  for (size_t i = 0; target_ && i < requests_.size(); ++i)
    if (const auto& lease = *requests_[i].lease;
        !is_granted(lease) || lease.granted->version != *target_)
      ask(i, choice::oldest_from, *target_);
}

void agreement::chase() {
  for (const auto& one : requests_)
    target_ = std::max(*target_, earliest_possible(*one.lease));
  for (size_t i = 0; i < requests_.size(); ++i) {
    const auto& [lease, from] = requests_[i];
    if (lease->failure)
      setback_ = lease->failure;
    // A request that waits for its source's next version needs no change if that can be the one.
    bool is_fine = lease->granted ? is_granted(*lease) && lease->granted->version == *target_
                                  : std::max(from, earliest_possible(*lease)) == *target_;
    if (!is_fine)
      ask(i, choice::oldest_from, *target_);
  }
}

expected<bool> agreement::check_restarts(last_pull_sources& last) {
  // Sources that this rank does not read count too, since the generator's other ranks read them.
  std::unordered_map<const source*, const grant*> grants;
  for (const auto& [lease, from] : requests_)
    grants[&lease->to()] = &*lease->granted;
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

void agreement::keep_leases(moment progress) const {
  for (const auto& one : requests_)
    if (one.lease && one.lease->granted)
      one.lease->keep(progress);
}

int64_t agreement::lowest_possible() const {
  auto lowest = target_.value_or(terms_.lowest);
  for (const auto& one : requests_)
    if (!target_ && !is_granted(*one.lease))
      lowest = std::max(lowest, earliest_possible(*one.lease));
  return lowest;
}

expected<void> agreement::check_alive(duration patience) const {
  for (const auto& one : requests_) {
    one.lease->keep(now(), patience / 4);
    if (!one.lease->failure && now() > one.lease->last_heard + patience)
      return unexpected{one.lease->to().blame(
          {errc::deadline, "it has stopped answering; check that it is running"})};
  }
  return {};
}

error agreement::delay() const {
  auto laggard = std::find_if(requests_.begin(), requests_.end(),
                              [](const auto& one) { return one.lease && !one.lease->granted; });
  if (laggard == requests_.end())
    return {errc::deadline, "the weights are still being relayed; allow more time"};
  const auto& lease = *laggard->lease;
  auto result = lease.to().blame(
      lease.parked_after
          ? make_failure(errc::deadline, "it has not published version {}{}; publish on every rank",
                         std::max(laggard->from, earliest_possible(lease)),
                         terms_.exactly ? "" : " or a later one")
          : error{errc::deadline, "it has not answered; check that it is running"});
  if (setback_)
    result.cause += fmt::format(" (earlier, {})", to_string(*setback_));
  return result;
}

} // namespace shardwire::sync
