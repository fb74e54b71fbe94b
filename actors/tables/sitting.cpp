#include "shardwire/actors/tables/sitting.hpp"

#include <fmt/format.h>

#include "shardwire/tensor/fail.hpp"

namespace shardwire::tables {
namespace {

using voter = ballot::voter;

expected<void> compare(const proposal& own, const proposal& other, const table_list& tables,
                       const std::string& both) {
  if (own.ranks != other.ranks)
    return fail(errc::plan, "{} were connected to different ranks; give all the same handles",
                both);
  if (own.tables != other.tables || other.from.size() != tables.size() ||
      other.to.size() != tables.size())
    return fail(errc::plan, "{} have different tables or states; give all the same", both);
  for (size_t i = 0; i < tables.size(); ++i) {
    if (own.from[i] != other.from[i])
      return fail_tensor(errc::plan, tables[i].name,
                         "{} differ on how it is sharded now; start all with the same plan", both);
    if (own.to[i] != other.to[i])
      return fail_tensor(errc::plan, tables[i].name,
                         "{} were given different plans for it; give all the same", both);
  }
  return {};
}

error blame(size_t rank, error reason) {
  if (!reason.cause.starts_with("rank"))
    reason.cause = fmt::format("rank {}: {}", rank, reason.cause);
  return reason;
}

} // namespace

sitting::sitting(std::shared_ptr<assembly> all, duration timeout)
    : all_(std::move(all)), timeout_(bounded_wait(timeout)), deadline_(now() + timeout_) {}

void sitting::cancel(const error& reason) {
  std::lock_guard lock{all_->mutex};
  cancelled_ = reason;
  all_->changed.notify_all();
}

void sitting::stir() {
  std::lock_guard lock{all_->mutex};
  all_->changed.notify_all();
}

void sitting::resume(int64_t round) {
  std::lock_guard lock{all_->mutex};
  round_ = round;
  // Each gets a fresh try before it counts as lost again.
  all_->lost.assign(all_->ranks.size(), false);
  all_->should_redial = true;
  all_->wake();
}

int64_t sitting::propose(proposal own) {
  resume(round_);
  std::lock_guard lock{all_->mutex};
  round_ = all_->rounds.enter(all_->ballots, own, all_->own.rank);
  votes().voters[all_->own.rank].proposed = std::move(own);
  all_->announce(round_, true);
  return round_;
}

std::optional<error> sitting::interruption() const {
  return all_->closed ? all_->closed : cancelled_;
}

std::optional<error> sitting::trouble() const {
  if (votes().objection)
    return votes().objection;
  for (size_t rank = 0; rank < all_->ranks.size(); ++rank)
    if (all_->lost[rank])
      return all_->loss_of(rank);
  return interruption();
}

std::string sitting::ranks_where(const std::function<bool(const voter&)>& test) const {
  dims found;
  for (int64_t rank = 0; rank < std::ssize(all_->ranks); ++rank)
    if (test(votes().voters[rank]))
      found.push_back(rank);
  return fmt::format("rank{} {}", found.size() == 1 ? "" : "s", fmt::join(found, ", "));
}

expected<void> sitting::wait(std::string_view activity, const std::function<bool()>& is_done) {
  std::unique_lock lock{all_->mutex};
  all_->changed.wait_until(lock, deadline_, [&] { return trouble() || is_done(); });
  if (auto reason = trouble())
    return unexpected{*reason};
  if (now() < deadline_)
    return {};
  return fail(errc::deadline, "{:g} s ran out while {}; check that every rank runs, or allow more",
              std::chrono::duration<double>{timeout_}.count(), activity);
}

expected<void> sitting::check() {
  return wait("moving shards", [] { return true; });
}

expected<void> sitting::agree(const table_list& tables) {
  auto agreed = compare_proposals(tables);
  std::lock_guard lock{all_->mutex};
  if (agreed)
    all_->rounds.confirm();
  else if (agreed.error().code == errc::plan)
    all_->rounds.refute();
  return agreed;
}

expected<void> sitting::compare_proposals(const table_list& tables) {
  auto is_missing = [](const voter& one) { return !one.proposed; };
  auto waited = wait("waiting for the plans", [&] {
    return std::none_of(votes().voters.begin(), votes().voters.end(), is_missing);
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
  if (!waited && waited.error().code == errc::deadline && !votes().objection &&
      std::any_of(voters.begin(), voters.end(), is_missing))
    return fail(errc::deadline,
                "{} did not call reshard within {:g} s; call it on every rank, or allow more time",
                ranks_where(is_missing), std::chrono::duration<double>{timeout_}.count());
  return waited;
}

void sitting::offer(const publisher_handle& shards) {
  std::lock_guard lock{all_->mutex};
  votes().voters[all_->own.rank].offer = shards;
  all_->announce(round_);
}

expected<std::vector<publisher_handle>> sitting::offers_of(const dims& ranks) {
  std::vector<publisher_handle> offers;
  for (auto rank : ranks) {
    std::optional<publisher_handle> offer;
    SHARDWIRE_CHECK(wait(fmt::format("waiting for the shards of rank {}", rank),
                         [&] { return (offer = votes().voters[rank].offer).has_value(); }));
    offers.push_back(*offer);
  }
  return offers;
}

void sitting::cast(const expected<void>& outcome) {
  std::lock_guard lock{all_->mutex};
  votes().cast(outcome.map_error([&](const error& one) { return blame(all_->own.rank, one); }));
  all_->announce(round_);
}

expected<bool> sitting::verdict(duration grace) {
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

error sitting::objection() {
  std::lock_guard lock{all_->mutex};
  return *votes().objection;
}

void sitting::await_receipts() {
  std::unique_lock lock{all_->mutex};
  all_->changed.wait_for(lock, std::chrono::seconds{1}, [&] {
    for (int64_t rank = 0; rank < std::ssize(all_->ranks); ++rank)
      if (rank != all_->own.rank && !all_->lost[rank] && !votes().voters[rank].knows_own_vote)
        return false;
    return true;
  });
}

} // namespace shardwire::tables
