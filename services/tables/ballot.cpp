#include "shardwire/services/tables/ballot.hpp"

#include <algorithm>

namespace shardwire::tables {

bool ballot::hear(size_t rank, vote_message news) {
  if (news.votes.size() != voters.size() || news.lost.size() != voters.size())
    news.votes.clear(); // It counts other ranks, which its proposal will show.
  auto& sender = voters[rank];
  if (news.proposed)
    sender.proposed = std::move(news.proposed);
  if (news.offer)
    sender.offer = std::move(news.offer);
  sender.sums.merge(news.sums);
  if (news.votes.empty())
    return false;
  sender.lost = std::move(news.lost);
  sender.knows_own_vote = sender.knows_own_vote || news.votes[own_] != vote::unknown;
  sender.knows_own_wish = std::max(sender.knows_own_wish, news.heard_wishes[own_]);
  bool is_news = news.own_wish.serial > sender.wished.serial;
  if (is_news)
    sender.wished = news.own_wish;
  if (news.settled && !settled) {
    settle(*news.settled);
    is_news = true;
  }
  for (size_t i = 0; i < voters.size(); ++i) {
    auto cast = news.votes[i];
    if (i == own_ || voters[i].cast != vote::unknown ||
        (cast != vote::yes && (cast != vote::no || !news.objection)))
      continue;
    voters[i].cast = cast;
    if (cast == vote::no && !objection)
      objection = news.objection;
    is_news = true;
  }
  return is_news;
}

void ballot::cast(const expected<void>& outcome) {
  if (voters[own_].cast != vote::unknown)
    return;
  voters[own_].cast = outcome ? vote::yes : vote::no;
  if (!outcome && !objection)
    objection = outcome.error();
}

void ballot::settle(bool commits) {
  settled = settled.value_or(commits);
  if (!*settled && !objection)
    objection = error{errc::cancelled, "ranks that were in doubt have settled on the old plan"};
}

vote_message ballot::tell(bool with_proposal) const {
  vote_message news{.offer = voters[own_].offer, .objection = objection};
  if (with_proposal)
    news.proposed = voters[own_].proposed;
  news.sums = voters[own_].sums;
  news.own_wish = voters[own_].wished;
  news.settled = settled;
  for (const auto& one : voters) {
    if (one.wished.serial > 0)
      news.heard_wishes[news.votes.size()] = one.wished.serial;
    news.votes.push_back(one.cast);
  }
  return news;
}

vote ballot::verdict() const {
  if (settled == true && voters[own_].cast == vote::yes)
    return vote::yes;
  if (objection)
    return vote::no;
  for (const auto& one : voters)
    if (one.cast != vote::yes)
      return vote::unknown;
  return vote::yes;
}

bool ballot::is_stuck(const std::vector<bool>& lost) const {
  for (size_t silent = 0; silent < voters.size(); ++silent) {
    if (voters[silent].cast != vote::unknown)
      continue;
    if (!lost[silent])
      return false;
    for (size_t i = 0; i < voters.size(); ++i)
      if (i != own_ && !lost[i] && (voters[i].lost.empty() || !voters[i].lost[silent]))
        return false;
  }
  return true;
}

} // namespace shardwire::tables
