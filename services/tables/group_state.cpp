#include "shardwire/services/tables/group_state.hpp"

#include <set>

#include "shardwire/base/fail.hpp"
#include "shardwire/services/host/service_client.hpp"
#include "shardwire/services/messages.hpp"

namespace shardwire::tables {
namespace {

using namespace std::chrono_literals;

/// Votes heard second-hand wait this long, in which the round mostly ends. Passing each on at once
/// would cost ranks cubed.
constexpr auto gossip_delay = 100ms;
constexpr duration longest_pause = 30s;

/// Passes votes between one rank and the others. Each rank is a client of every other: it sends its
/// news there, and gets from there what it may have missed.
class vote_exchange final : public service {
public:
  vote_exchange(service_actor& self, std::shared_ptr<group_state> shared)
      : self_(self), all_(std::move(shared)) {
    std::lock_guard lock{all_->mutex};
    all_->transfers = &self.transfers();
    all_->wake = [this, home = executor::current()->share()] { home->post([this] { advance(); }); };
    all_->wake(); // It may have been connected already.
  }

  caf::message_handler handlers() override {
    return self_.serve<std::variant<vote_message>>(*this);
  }

  void handle(client_id client, vote_message news) {
    unread_.emplace_back(client, std::move(news));
    advance();
  }

  future<void> stop(const error& reason) override {
    std::lock_guard lock{all_->mutex};
    all_->closed = reason;
    all_->wake();
    return quiet_.get_future();
  }

private:
  struct peer {
    std::unique_ptr<service_client> client;
    moment next_try;
    duration pause = 250ms;
  };

  void advance() {
    std::lock_guard lock{all_->mutex};
    next_due_ = moment::max();
    if (!all_->ranks.empty()) {
      dial_all();
      for (auto& [client, news] : std::exchange(unread_, {}))
        hear(client, std::move(news));
      send_news();
    }
    alarm_ = next_due_ == moment::max()
                 ? timer{}
                 : timer{*executor::current(), next_due_ - now(), all_->wake};
    all_->changed.notify_all();
    if (all_->closed && !all_->is_busy && all_->news.empty())
      quiet_.set({});
  }

  bool is_due(moment when) {
    if (now() >= when)
      return true;
    next_due_ = std::min(next_due_, when);
    return false;
  }

  void lose_rank(size_t rank) {
    auto& one = peers_[rank];
    one = {nullptr, now() + one.pause, std::min(2 * one.pause, longest_pause)};
    std::lock_guard lock{all_->mutex};
    if (!all_->lost[rank])
      for (const auto& [round, votes] : all_->ballots)
        all_->news.try_emplace(round);
    all_->lost[rank] = true;
    all_->wake();
  }

  void dial_all() {
    peers_.resize(all_->ranks.size());
    bool at_once = std::exchange(all_->should_redial, false);
    auto receive = [this](const caf::message& news) {
      if (news.match_elements<vote_message>())
        handle(0, news.get_as<vote_message>(0));
    };
    for (size_t rank = 0; rank < peers_.size(); ++rank) {
      const auto& other = all_->ranks[rank];
      auto& one = peers_[rank];
      if (other.id == all_->own.id || one.client || !(at_once || is_due(one.next_try)))
        continue;
      rank_by_id_[other.id] = rank;
      one.client = std::make_unique<service_client>(
          self_, other.owner, actor_name(other.id),
          service_client::handlers{receive, [this, rank](error&) { lose_rank(rank); }});
      for (auto& news : all_news())
        one.client->send(std::move(news));
    }
  }

  vote_message vote_message_of(round_id round, bool with_proposal) const {
    auto news = all_->ballots.at(round).tell(with_proposal);
    news.sender = all_->own.id;
    news.round = round;
    news.lost = all_->lost;
    return news;
  }

  /// A greeting, and all that this rank knows, for one that may have missed something.
  std::vector<vote_message> all_news() const {
    std::vector<vote_message> all{{all_->own.id}};
    for (const auto& [round, votes] : all_->ballots)
      all.push_back(vote_message_of(round, true));
    return all;
  }

  /// `client` is 0 for what has come back on this rank's own connection.
  void hear(client_id client, vote_message news) {
    auto sender = rank_by_id_.find(news.sender);
    if (sender == rank_by_id_.end())
      return;
    auto rank = sender->second;
    if (client == 0 && peers_[rank].client) {
      all_->lost[rank] = false;
      peers_[rank].pause = peer{}.pause;
    } else if (!news.round) {
      for (auto& known : all_news())
        self_.notify(client, std::move(known));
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
    if (!gossip_.empty() && is_due(gossip_time_))
      for (auto round : std::exchange(gossip_, {}))
        all_->news.try_emplace(round);
    for (auto [round, with_proposal] : std::exchange(all_->news, {})) {
      gossip_.erase(round);
      if (!all_->ballots.contains(round))
        continue;
      auto news = vote_message_of(round, with_proposal);
      for (const auto& one : peers_)
        if (one.client)
          one.client->send(news);
    }
  }

  service_actor& self_;
  std::shared_ptr<group_state> all_;
  std::vector<peer> peers_;
  std::map<uint64_t, size_t> rank_by_id_;
  std::vector<std::pair<client_id, vote_message>> unread_;
  std::set<round_id> gossip_;
  moment gossip_time_;
  moment next_due_;
  timer alarm_;
  promise<void> quiet_;
};

} // namespace

std::string actor_name(uint64_t id) {
  return fmt::format("shardwire.tables/{:016x}", id);
}

error group_state::loss_of(size_t rank) const {
  return {errc::peer_lost, fmt::format("rank {} has ended or is out of reach", rank),
          to_string(ranks[rank].owner)};
}

std::unique_ptr<service> group_state::make_service(service_actor& self,
                                                   std::shared_ptr<group_state> shared) {
  return std::make_unique<vote_exchange>(self, std::move(shared));
}

} // namespace shardwire::tables
