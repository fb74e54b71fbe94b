#include "shardwire/services/tables/group_state.hpp"

#include <set>

#include "shardwire/base/fail.hpp"

namespace shardwire::tables {
namespace {

using namespace std::chrono_literals;

/// Votes heard second-hand wait this long, in which the round mostly ends. Passing each on at once
/// would cost ranks cubed.
constexpr auto gossip_delay = 100ms;
constexpr duration longest_pause = 30s;

class delegate final : public resident, line_listener {
public:
  delegate(mailbox& box, std::shared_ptr<group_state> shared) : box_(box), all_(std::move(shared)) {
    std::lock_guard lock{all_->mutex};
    all_->transfers = &box.transfers();
    all_->wake = box.waker();
    all_->wake(); // It may have been connected already.
  }

  line_listener& door() override { return *this; }

  void receive(line_id line, std::string_view bytes) override {
    if (!decode(bytes, unread_.emplace_back(line, vote_message{}).second))
      unread_.pop_back();
  }

  void lose(line_id line, const error&) override {
    std::lock_guard lock{all_->mutex};
    for (size_t rank = 0; rank < peers_.size(); ++rank) {
      auto& one = peers_[rank];
      if (one.line != line)
        continue;
      one = {0, now() + one.pause, std::min(2 * one.pause, longest_pause)};
      if (!all_->lost[rank])
        for (const auto& [round, votes] : all_->ballots)
          all_->news.try_emplace(round);
      all_->lost[rank] = true;
    }
  }

  void advance() override {
    std::lock_guard lock{all_->mutex};
    if (!all_->ranks.empty()) {
      dial_all();
      for (auto& [line, news] : std::exchange(unread_, {}))
        hear(line, std::move(news));
      send_news();
    }
    all_->changed.notify_all();
  }

  void add_figures(sync_figures&) const override {}

  void stop(const error& reason) override {
    std::lock_guard lock{all_->mutex};
    all_->closed = reason;
  }

  bool is_quiet() const override {
    std::lock_guard lock{all_->mutex};
    return !all_->is_busy && all_->news.empty();
  }

private:
  struct peer {
    line_id line = 0;
    moment next_try;
    duration pause = 250ms;
  };

  void dial_all() {
    peers_.resize(all_->ranks.size());
    bool at_once = std::exchange(all_->should_redial, false);
    for (size_t rank = 0; rank < peers_.size(); ++rank) {
      const auto& other = all_->ranks[rank];
      auto& one = peers_[rank];
      if (other.id == all_->own.id || one.line != 0 || !(at_once || box_.is_due(one.next_try)))
        continue;
      rank_by_id_[other.id] = rank;
      one.line = box_.dial(other.owner, actor_name(other.id), *this);
      box_.send(one.line, encode(vote_message{all_->own.id}));
      tell_all(one.line);
    }
  }

  std::string vote_message_of(round_id round, bool with_proposal) const {
    auto news = all_->ballots.at(round).tell(with_proposal);
    news.sender = all_->own.id;
    news.round = round;
    news.lost = all_->lost;
    return encode(news);
  }

  /// For a rank that may have missed something.
  void tell_all(line_id line) {
    for (const auto& [round, votes] : all_->ballots)
      box_.send(line, vote_message_of(round, true));
  }

  void hear(line_id line, vote_message news) {
    auto sender = rank_by_id_.find(news.sender);
    if (sender == rank_by_id_.end())
      return;
    auto rank = sender->second;
    if (line == peers_[rank].line) {
      all_->lost[rank] = false;
      peers_[rank].pause = peer{}.pause;
    } else if (!news.round) {
      box_.send(line, encode(vote_message{all_->own.id}));
      tell_all(line);
    }
    if (!news.round || *news.round < all_->first_round)
      return;
    auto round = *news.round;
    auto& votes = all_->ballot_of(round);
    bool was_open = votes.verdict() == vote::unknown;
    if (!votes.hear(rank, std::move(news)))
      return;
    if (was_open && votes.verdict() != vote::unknown) {
      all_->news.try_emplace(round);
      return;
    }
    if (gossip_.empty())
      gossip_time_ = now() + gossip_delay;
    gossip_.insert(round);
  }

  void send_news() {
    if (!gossip_.empty() && box_.is_due(gossip_time_))
      for (auto round : std::exchange(gossip_, {}))
        all_->news.try_emplace(round);
    for (auto [round, with_proposal] : std::exchange(all_->news, {})) {
      gossip_.erase(round);
      if (!all_->ballots.contains(round))
        continue;
      auto bytes = vote_message_of(round, with_proposal);
      for (const auto& one : peers_)
        box_.send(one.line, bytes);
    }
  }

  mailbox& box_;
  std::shared_ptr<group_state> all_;
  std::vector<peer> peers_;
  std::map<uint64_t, size_t> rank_by_id_;
  std::vector<std::pair<line_id, vote_message>> unread_;
  std::set<round_id> gossip_;
  moment gossip_time_;
};

} // namespace

std::string actor_name(uint64_t id) {
  return fmt::format("shardwire.tables/{:016x}", id);
}

error group_state::loss_of(size_t rank) const {
  return {errc::peer_lost, fmt::format("rank {} has ended or is out of reach", rank),
          to_string(ranks[rank].owner)};
}

std::unique_ptr<resident> group_state::seat(mailbox& box, std::shared_ptr<group_state> shared) {
  return std::make_unique<delegate>(box, std::move(shared));
}

} // namespace shardwire::tables
