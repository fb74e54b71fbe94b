#include "shardwire/actors/tables/round_counter.hpp"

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

} // namespace

int64_t round_counter::enter(const std::map<int64_t, ballot>& known, const proposal& own,
                             size_t own_rank) {
  auto fits = [&](int64_t round) {
    return !known.contains(round) || may_be_for(known.at(round), own, own_rank);
  };
  auto has_failed = [&](int64_t round) {
    return known.contains(round) && known.at(round).verdict() == vote::no;
  };
  auto counted = last_ + 1;
  // Rounds that the others have left without this rank cannot have committed.
  auto latest = known.empty() ? counted : std::max(counted, known.rbegin()->first);
  bool is_retry = std::exchange(last_plan_, own.to) == own.to;
  bool should_join_latest = fits(latest) && (is_retry || !has_failed(latest));
  if (fits(counted) && !should_join_latest)
    last_ = counted;
  else
    last_ = has_failed(latest) && came_late_ ? latest + 1 : latest;
  came_late_ = has_failed(last_);
  skipped_ += last_ - counted;
  return last_;
}

} // namespace shardwire::tables
