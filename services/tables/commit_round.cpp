#include "shardwire/services/tables/commit_round.hpp"

#include <fmt/ranges.h>

#include "shardwire/base/fail.hpp"

namespace shardwire::tables {
namespace {

using voter = ballot::voter;

constexpr size_t most_failed_plans = 16;

/// A frozen rank holds a choice up for this long. It hears of the choice before it can make its
/// own.
constexpr duration wish_patience = std::chrono::seconds{5};

expected<void> compare(const proposal& own, const proposal& other, const table_list& tables,
                       const std::string& both) {
  if (own.ranks != other.ranks)
    return fail(
        errc::plan,
        "{} were connected to different ranks; pass the same handles to connect on every rank",
        both);
  if (own.tables != other.tables || other.from.size() != tables.size() ||
      other.to.size() != tables.size())
    return fail(errc::plan, "{} have different tables or states; give every rank the same tables",
                both);
  for (size_t i = 0; i < tables.size(); ++i) {
    if (own.from[i] != other.from[i])
      return fail_tensor(errc::plan, tables[i].name,
                         "{} differ on how it is sharded now; start every rank with the same plan",
                         both);
    if (own.to[i] != other.to[i])
      return fail_tensor(errc::plan, tables[i].name,
                         "{} were given different plans for it; give every rank the same plan",
                         both);
  }
  return {};
}

error blame(size_t rank, error reason) {
  if (!reason.cause.starts_with("rank"))
    reason.cause = fmt::format("rank {}: {}", rank, reason.cause);
  return reason;
}

} // namespace

commit_round::commit_round(std::shared_ptr<group_state> all, duration timeout)
    : all_(std::move(all)), timeout_(bounded_wait(timeout)), deadline_(now() + timeout_) {}

void commit_round::cancel(const error& reason) {
  std::lock_guard lock{all_->mutex};
  cancelled_ = reason;
  all_->changed.notify_all();
}

void commit_round::stir() {
  std::lock_guard lock{all_->mutex};
  all_->changed.notify_all();
}

void commit_round::resume(round_id round) {
  std::lock_guard lock{all_->mutex};
  round_ = round;
  // Each gets a fresh try before it counts as lost again.
  all_->lost.assign(all_->ranks.size(), false);
  all_->should_redial = true;
  all_->wake();
}

expected<void> commit_round::check_step(std::optional<int64_t> step) const {
  std::lock_guard lock{all_->mutex};
  if (auto least = std::max<int64_t>(all_->first_round.step, 0); step && *step < least)
    return fail(errc::invalid_argument,
                "the step is {}; give one from {} up, since steps never go back", *step, least);
  return {};
}

void commit_round::propose(proposal own, std::optional<int64_t> step) {
  resume(round_);
  std::lock_guard lock{all_->mutex};
  has_step_ = step.has_value();
  if (!has_step_)
    own.failed_plans = all_->failed_plans;
  auto number = step.value_or(all_->first_round.step);
  auto round = all_->counters[number].enter(all_->ballots, number, own, all_->own.rank);
  enter_round(round, std::move(own));
}

void commit_round::enter_round(round_id round, proposal own) {
  round_ = round;
  votes().voters[all_->own.rank].proposed = std::move(own);
  all_->announce(round_, true);
}

std::optional<error> commit_round::interruption() const {
  return all_->closed ? all_->closed : cancelled_;
}

std::optional<error> commit_round::trouble() const {
  if (votes().objection)
    return votes().objection;
  for (size_t rank = 0; rank < all_->ranks.size(); ++rank)
    if (all_->lost[rank])
      return all_->loss_of(rank);
  return interruption();
}

std::string commit_round::ranks_where(const std::function<bool(const voter&)>& test) const {
  dims found;
  for (int64_t rank = 0; rank < std::ssize(all_->ranks); ++rank)
    if (test(votes().voters[rank]))
      found.push_back(rank);
  return fmt::format("rank{} {}", found.size() == 1 ? "" : "s", fmt::join(found, ", "));
}

expected<void> commit_round::wait(std::string_view activity, const std::function<bool()>& is_done) {
  std::unique_lock lock{all_->mutex};
  all_->changed.wait_until(lock, deadline_, [&] { return trouble() || is_done(); });
  if (auto reason = trouble())
    return unexpected{*reason};
  if (now() < deadline_)
    return {};
  return fail(errc::deadline,
              "{:g} s ran out while {}; check that every rank is running, or allow more time",
              std::chrono::duration<double>{timeout_}.count(), activity);
}

expected<void> commit_round::check() {
  return wait("moving shards", [] { return true; });
}

expected<void> commit_round::agree(const table_list& tables) {
  auto agreed = compare_proposals(tables);
  while (!agreed && go_on_for_ranks_behind(agreed.error()))
    agreed = compare_proposals(tables);
  std::lock_guard lock{all_->mutex};
  auto& counter = all_->counters[round_.step];
  auto& failed = all_->failed_plans;
  if (agreed) {
    counter.confirm();
    failed.clear();
    return agreed;
  }
  if (agreed.error().code == errc::plan)
    counter.refute();
  failed.push_back(plan_mark(*votes().voters[all_->own.rank].proposed));
  if (failed.size() > most_failed_plans)
    failed.erase(failed.begin());
  return agreed;
}

bool commit_round::go_on_for_ranks_behind(const error& failure) {
  std::unique_lock lock{all_->mutex};
  if (has_step_ || failure.code != errc::plan || all_->failed_plans.empty())
    return false;
  // Another rank's objection may have overtaken some of the proposals that it is about.
  auto has_all = [&] {
    return std::ranges::all_of(votes().voters, [](auto& one) { return one.proposed.has_value(); });
  };
  if (!all_->changed.wait_for(lock, std::min<duration>(time_left(), std::chrono::seconds{1}),
                              has_all))
    return false;
  auto own = *votes().voters[all_->own.rank].proposed;
  std::optional<size_t> earliest;
  for (const auto& one : votes().voters) {
    if (one.proposed->refusal)
      return false;
    if (one.proposed->to == own.to)
      continue;
    auto place = place_behind(*one.proposed, own);
    if (!place)
      return false;
    earliest = std::min(earliest.value_or(*place), *place);
  }
  if (!earliest)
    return false;
  votes().cast(unexpected{blame(all_->own.rank, failure)});
  all_->announce(round_);
  // Each failed plan is waited for once, so that a rank that never catches up holds up no more.
  auto& failed = all_->failed_plans;
  failed.erase(failed.begin(), failed.begin() + static_cast<ptrdiff_t>(*earliest) + 1);
  own.failed_plans = failed;
  enter_round(all_->counters[round_.step].go_on(round_), std::move(own));
  return true;
}

/// A rank that waits at a later step will not come back to this one.
std::optional<error> commit_round::find_rank_ahead() const {
  for (auto later = all_->ballots.upper_bound({round_.step, INT64_MAX});
       later != all_->ballots.end(); ++later) {
    const auto& [round, theirs] = *later;
    if (theirs.verdict() != vote::unknown)
      continue;
    for (size_t rank = 0; rank < theirs.voters.size(); ++rank)
      if (theirs.voters[rank].proposed && !votes().voters[rank].proposed)
        return make_failure(errc::plan,
                            "rank {} is at step {}, and rank {} {}; call reshard at the same steps "
                            "on every rank",
                            rank, round.step, all_->own.rank,
                            has_step_ ? fmt::format("at step {}", round_.step) : "gave no step");
  }
  return std::nullopt;
}

expected<void> commit_round::compare_proposals(const table_list& tables) {
  auto is_missing = [](const voter& one) { return !one.proposed; };
  std::optional<error> ahead;
  auto waited = wait("waiting for the plans", [&] {
    ahead = find_rank_ahead();
    return ahead || std::none_of(votes().voters.begin(), votes().voters.end(), is_missing);
  });
  std::lock_guard lock{all_->mutex};
  const auto& voters = votes().voters;
  auto own = static_cast<size_t>(all_->own.rank);
  if (voters[own].proposed->refusal)
    return unexpected{blame(own, *voters[own].proposed->refusal)};
  for (size_t rank = 0; rank < voters.size(); ++rank) {
    const auto& other = voters[rank].proposed;
    if (other && other->refusal)
      return unexpected{blame(rank, *other->refusal)};
    if (other)
      SHARDWIRE_CHECK(compare(*voters[own].proposed, *other, tables,
                              fmt::format("ranks {} and {}", own, rank)));
  }
  if (ahead)
    return unexpected{*ahead};
  if (!waited && waited.error().code == errc::deadline && !votes().objection &&
      std::any_of(voters.begin(), voters.end(), is_missing))
    return fail(errc::deadline,
                "{} did not call reshard within {:g} s; call it on every rank, or allow more time",
                ranks_where(is_missing), std::chrono::duration<double>{timeout_}.count());
  return waited;
}

void commit_round::offer(const publisher_handle& shards) {
  std::lock_guard lock{all_->mutex};
  votes().voters[all_->own.rank].offer = shards;
  all_->announce(round_);
}

expected<std::vector<publisher_handle>> commit_round::offers_of(const dims& ranks) {
  std::vector<publisher_handle> offers;
  for (auto rank : ranks) {
    std::optional<publisher_handle> offer;
    SHARDWIRE_CHECK(wait(fmt::format("waiting for the shards of rank {}", rank),
                         [&] { return (offer = votes().voters[rank].offer).has_value(); }));
    offers.push_back(*offer);
  }
  return offers;
}

void commit_round::tell_sums(replica_sums sums) {
  std::lock_guard lock{all_->mutex};
  votes().voters[all_->own.rank].sums = std::move(sums);
  all_->announce(round_);
}

expected<uint64_t> commit_round::sum_of(int64_t rank, uint64_t key) {
  SHARDWIRE_CHECK(wait(fmt::format("waiting to compare replicas with rank {}", rank),
                       [&] { return votes().voters[rank].sums.contains(key); }));
  std::lock_guard lock{all_->mutex};
  return votes().voters[rank].sums.at(key);
}

void commit_round::cast(const expected<void>& outcome) {
  std::lock_guard lock{all_->mutex};
  votes().cast(outcome.map_error([&](const error& one) { return blame(all_->own.rank, one); }));
  all_->announce(round_);
}

expected<bool> commit_round::verdict(duration grace) {
  std::unique_lock lock{all_->mutex};
  all_->changed.wait_until(lock, deadline_ + std::min(grace, timeout_), [&] {
    return votes().verdict() != vote::unknown || votes().is_stuck(all_->lost) || interruption();
  });
  if (auto result = votes().verdict(); result != vote::unknown)
    return result == vote::yes;
  return fail(errc::unknown_outcome,
              "this rank voted yes and has no vote from {}, so it is in doubt and keeps the shards "
              "of both plans; call settle",
              ranks_where([](const voter& one) { return one.cast == vote::unknown; }));
}

expected<bool> commit_round::choose(bool commits) {
  std::unique_lock lock{all_->mutex};
  auto& voters = votes().voters;
  auto& own = voters[all_->own.rank].wished;
  // Of two ranks that choose at once, at least one hears the other's wish before its own is known.
  auto is_known_to_all = [&] {
    for (int64_t rank = 0; rank < std::ssize(voters); ++rank)
      if (rank != all_->own.rank && !all_->lost[rank] && voters[rank].cast == vote::yes &&
          voters[rank].knows_own_wish < own.serial)
        return false;
    return true;
  };
  own = {own.serial + 1, commits};
  all_->announce(round_);
  all_->changed.wait_for(lock, wish_patience, [&] {
    return votes().verdict() != vote::unknown || is_known_to_all() || interruption();
  });
  own = {own.serial + 1, std::nullopt};
  all_->announce(round_);
  const char* other_plan = commits ? "old" : "new";
  if (votes().settled == !commits)
    return fail(errc::plan, "another rank has settled on the {0} plan; settle on the {0} one too",
                other_plan);
  if (auto result = votes().verdict(); result != vote::unknown)
    return result == vote::yes;
  if (auto reason = interruption())
    return unexpected{*reason};
  auto disagrees = [&](const voter& one) { return one.wished.commits == !commits; };
  if (std::ranges::any_of(voters, disagrees))
    return fail(errc::plan, "{} chose the {} plan; settle again, with one choice on every rank",
                ranks_where(disagrees), other_plan);
  votes().settle(commits);
  return commits;
}

error commit_round::objection() {
  std::lock_guard lock{all_->mutex};
  return *votes().objection;
}

void commit_round::await_receipts() {
  std::unique_lock lock{all_->mutex};
  all_->changed.wait_for(lock, std::chrono::seconds{1}, [&] {
    for (int64_t rank = 0; rank < std::ssize(all_->ranks); ++rank)
      if (rank != all_->own.rank && !all_->lost[rank] && !votes().voters[rank].knows_own_vote)
        return false;
    return true;
  });
}

} // namespace shardwire::tables
