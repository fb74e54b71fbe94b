#include "shardwire/services/sync/reader/group_member.hpp"

#include "shardwire/base/encoding/sealed.hpp"
#include "shardwire/base/fail.hpp"

namespace shardwire::sync {
namespace {

/// Every rank orders the sources alike, whatever their order in its list and whichever it reads.
/// Those that seem frozen come last.
std::vector<std::shared_ptr<source>> by_preference(const sync_plan& plan,
                                                   const std::string& group) {
  std::multimap<std::pair<bool, uint64_t>, std::shared_ptr<source>> ranked;
  for (const auto& one : plan.listed) {
    bool is_done_without = !one->is_ready() && std::ranges::count(plan.live, one) == 0;
    ranked.emplace(std::pair{is_done_without || one->neglects_group(),
                             short_fingerprint(encode(group, one->handle()))},
                   one);
  }
  std::vector<std::shared_ptr<source>> sources;
  sources.reserve(ranked.size());
  for (auto& [weight, one] : ranked)
    sources.push_back(std::move(one));
  return sources;
}

} // namespace

group_member::group_member(const subscriber_group& group, bool is_staging, condition& changed)
    : said_{0, encode(group.name, is_staging), group.rank, group.size},
      shown_name_(group.name),
      changed_(changed) {}

expected<bool> group_member::advance(const sync_plan& plan) {
  if (meeting_) {
    const auto& failure = meeting_->failure;
    if (failure && failure->code != errc::peer_lost && failure->code != errc::stale_handle)
      return unexpected{error{failure->code, failure->cause}}; // The publisher is not to blame.
    auto is_host = [&](const auto& one) { return one.get() == &meeting_->to(); };
    if (failure || std::ranges::none_of(plan.listed, is_host))
      meeting_.reset();
  }
  if (meeting_)
    return news().has_all_ranks;
  expected<bool> reached = false;
  for (const auto& one : by_preference(plan, said_.group)) {
    reached = one->reach();
    if (reached == true) {
      said_.version = no_version;
      said_.is_filled = false;
      auto first = said_;
      first.is_first = true;
      meeting_.emplace(one, [this] { changed_.notify(); }).report(std::move(first));
    }
    if (reached)
      return false;
  }
  return reached;
}

group_state group_member::news() const {
  return meeting_ ? meeting_->group_news.value_or(group_state{}) : group_state{};
}

void group_member::report(int64_t version, bool is_filled) {
  if (!news().has_all_ranks || (version == said_.version && is_filled == said_.is_filled))
    return;
  said_.version = version;
  said_.is_filled = is_filled;
  meeting_->report(said_);
}

void group_member::start_again() {
  said_.starts_again = true;
  if (meeting_)
    meeting_->report(said_);
}

error group_member::delay() const {
  if (meeting_ && !meeting_->group_news)
    return meeting_->to().blame({errc::deadline, "it has not answered; check that it is running"});
  if (news().has_all_ranks)
    return make_failure(
        errc::deadline,
        "other ranks of group '{}' have not filled version {}; see their errors, or "
        "allow more time",
        shown_name_, version());
  return make_failure(errc::deadline,
                      "not all {} ranks of group '{}' have made this call; make it on every rank, "
                      "and give all of them the same sources",
                      said_.size, shown_name_);
}

} // namespace shardwire::sync
