#include "shardwire/services/tables/round_counter.hpp"

#include <algorithm>

#include "shardwire/base/encoding/sealed.hpp"

namespace shardwire::tables {
namespace {

/// Unless others have proposed plans there, and none is this one. A refusal has no plan.
bool may_be_for(const ballot& round, const proposal& own, size_t own_rank) {
  bool has_other_plan = false;
  for (size_t rank = 0; rank < round.voters.size(); ++rank) {
    const auto& other = round.voters[rank].proposed;
    if (rank == own_rank || !other || other->refusal)
      continue;
    if (own.refusal || other->to == own.to)
      return true;
    has_other_plan = true;
  }
  return !has_other_plan;
}

/// How many calls ago `second` failed on the plan of `first`, or else the largest number.
size_t lag_of(const proposal& first, const proposal& second) {
  const auto& failed = second.failed_plans;
  auto mark = plan_mark(first);
  auto found = std::find(failed.rbegin(), failed.rend(), mark);
  return mark == 0 || found == failed.rend() ? SIZE_MAX : found - failed.rbegin() + 1;
}

} // namespace

uint64_t plan_mark(const proposal& one) {
  return one.to == one.from ? 0 : short_fingerprint(encode(one.to));
}

std::optional<size_t> place_behind(const proposal& other, const proposal& own) {
  bool is_retry = lag_of(other, other) == 1;
  auto lag = lag_of(other, own);
  if (is_retry || other.from != own.from || lag >= lag_of(own, other))
    return std::nullopt;
  return own.failed_plans.size() - lag;
}

round_id round_counter::enter(const std::map<round_id, ballot>& known, int64_t step,
                              const proposal& own, size_t own_rank) {
  auto fits = [&](int64_t attempt) {
    auto found = known.find({step, attempt});
    return found == known.end() || may_be_for(found->second, own, own_rank);
  };
  auto has_failed = [&](int64_t attempt) {
    auto found = known.find({step, attempt});
    return found != known.end() && found->second.verdict() == vote::no;
  };
  auto counted = last_ + 1;
  // Rounds that the others have left without this rank cannot have committed.
  auto latest = counted;
  for (auto one = known.lower_bound({step, counted}); one != known.end() && one->first.step == step;
       ++one)
    latest = one->first.attempt;
  bool is_retry = std::exchange(last_plan_, own.to) == own.to;
  bool should_join_latest = fits(latest) && (is_retry || !has_failed(latest));
  if (fits(counted) && !should_join_latest)
    last_ = counted;
  else
    last_ = has_failed(latest) && came_late_ ? latest + 1 : latest;
  came_late_ = has_failed(last_);
  skipped_ += last_ - counted;
  return {step, last_};
}

} // namespace shardwire::tables
