#include "shardwire/services/sync/reader/source.hpp"

#include <atomic>

#include "shardwire/base/fail.hpp"
#include "shardwire/base/system/forks.hpp"
#include "shardwire/net/auth/token.hpp"

namespace shardwire::sync {
namespace {

/// Unique among the readers of a source, and cheaper than a random number each.
uint64_t next_ticket() {
  struct counter {
    std::atomic<uint64_t> last = random_id() >> 1;
  };
  return ++of_this_process<counter>().last;
}

void file(ticket& into, const parked& news) {
  into.parked_after = news.latest;
}

void file(ticket& into, grant& news) {
  into.granted = std::move(news);
}

void file(ticket& into, const ended& news) {
  into.failure = into.to().blame(news.reason);
}

void file(ticket&, const renewed&) {}

void file(ticket& into, const confirmed&) {
  into.is_confirmed = true;
}

void file(ticket& into, const part_confirmed&) {
  into.is_part_confirmed = true;
}

void file(ticket& into, handles& news) {
  into.encoded_handles = std::move(news.encoded);
}

void file(ticket& into, packed& news) {
  into.packed_slots.push_back(std::move(news));
}

void file(ticket& into, joined& news) {
  into.introduction = std::move(news);
}

void file(ticket& into, digests& news) {
  into.digested = std::move(news);
}

void file(ticket& into, const group_state& news) {
  into.group_news = news;
}

} // namespace

ticket::ticket(std::shared_ptr<source> to) : to_(std::move(to)), id_(next_ticket()) {
  to_->tickets_[id_] = this;
  if (to_->line_ == 0)
    failure = to_->blame({errc::peer_lost, "the link was lost; check that it is still running"});
}

// NOLINTNEXTLINE(bugprone-exception-escape): only an empty variant throws, and this makes none.
ticket::~ticket() {
  if (needs_release_)
    send(release{});
  to_->tickets_.erase(id_);
}

void ticket::transmit(const request& message) {
  is_lease_ = is_lease_ || std::holds_alternative<want>(message);
  needs_release_ = needs_release_ || is_lease_ || std::holds_alternative<group_progress>(message);
  if (const auto* said = std::get_if<group_progress>(&message); said != nullptr && said->is_first)
    to_->group_asked_ = to_->group_asked_.value_or(now());
  if (!failure && !is_confirmed)
    to_->box_.send(to_->line_, to_bytes(message));
}

void ticket::keep(moment progress, duration longest_pause) {
  auto term = to_->about().lease_term;
  auto pause = std::min(term / 8, longest_pause);
  if (failure || is_confirmed || !to_->box_.is_due(renewed_ + pause))
    return;
  renewed_ = now();
  to_->box_.wake_by(renewed_ + pause);
  if (renewed_ - progress < term / 2)
    send(renew{});
}

void ticket::give_up(const error& reason) {
  send(release{});
  failure = to_->blame(reason);
}

expected<std::shared_ptr<const catalog::name_list>> name_lists::decode(const std::string& bytes) {
  if (auto found = known_.find(bytes); found != known_.end())
    if (auto live = found->second.lock())
      return live;
  auto names = std::make_shared<catalog::name_list>();
  if (!shardwire::decode(bytes, *names))
    return unexpected{unreadable_message()};
  std::erase_if(known_, [](const auto& entry) { return entry.second.expired(); });
  known_[bytes] = names;
  return names;
}

expected<bool> source::reach() {
  if (state_ == state::idle) {
    if (line_ == 0)
      line_ = box_.dial(handle_.owner, actor_name(handle_), *this);
    box_.send(line_, to_bytes(request{describe{}}));
    asked_ = now();
    state_ = state::asking;
  } else if (state_ == state::locating && locating_->done()) {
    auto found = std::exchange(locating_, {})->get();
    state_ = state::ready;
    if (found)
      about_.where = std::move(*found);
    else
      give_up(found.error());
  }
  if (state_ == state::failed)
    return unexpected{failure_};
  return is_ready();
}

void source::retry() {
  if (state_ == state::failed)
    state_ = state::idle;
}

void source::mark_outdated() {
  if (state_ == state::ready)
    state_ = state::idle;
}

error source::blame(error failure) const {
  failure.peer = to_string(handle_.owner);
  return failure;
}

expected<void> source::learn(const description& said) {
  if (state_ != state::asking || said.lease_term <= 0 || said.slot_bytes <= 0)
    return unexpected{unreadable_message()};
  if (said.id != about_.id)
    clock_ = {};
  if (said.id != about_.id || said.catalog_id != about_.catalog_id) {
    SHARDWIRE_TRY(names, names_.decode(said.names));
    SHARDWIRE_TRY(contents, decode_entries(said.entries, std::move(names)));
    about_ = {said.id, said.catalog_id, std::make_shared<catalog>(std::move(contents))};
  }
  life_ = said.life;
  learn(asked_, said.life);
  described_ = clock_.latest(said.life.now);
  about_.lease_term = duration{said.lease_term};
  about_.slot_bytes = said.slot_bytes;
  about_.mappable = said.mappable;
  about_.run = said.run;
  about_.is_in_files = said.is_in_files;
  locating_ = box_.watch(box_.transfers().locate(said.address));
  state_ = state::locating;
  return {};
}

void source::learn(moment asked, const source_history& said) {
  clock_.observe(asked, said.now, now());
  life_.first_version = said.first_version;
  life_.first_served = said.first_served;
}

version_report source::report_on(int64_t version, const grant* granted) const {
  // Doubt counts against a restart, or ranks that start together could be taken for one.
  version_report said{about_.id, born()};
  said.restarts = about_.run.restarts;
  if (life_.first_version != no_version)
    said.first_version = life_.first_version;
  if (life_.first_served)
    said.first_served = clock_.latest(*life_.first_served);
  // A version that it no longer remembers came before those that it does.
  const auto& times = (granted != nullptr ? granted->life : life_).published;
  if (auto next = times.lower_bound(version);
      next != times.end() &&
      (next->first == version || (next == times.begin() && version >= life_.first_version)))
    said.published = clock_.latest(next->second);
  return said;
}

bool source::neglects_group() const {
  return group_asked_ && now() - *group_asked_ > std::chrono::seconds{1};
}

bool source::is_silent() const {
  return !is_ready() || neglects_group() ||
         std::any_of(tickets_.begin(), tickets_.end(), [](const auto& entry) {
           const auto& one = *entry.second;
           return one.is_lease_ && !one.parked_after && !one.granted && !one.failure;
         });
}

void source::receive(line_id, std::string_view bytes) {
  group_asked_.reset();
  auto message = parse_reply(bytes);
  if (!message)
    return give_up(message.error());
  std::visit(
      [this]<class News>(News& news) {
        if constexpr (std::is_same_v<News, description>) {
          if (auto learnt = learn(news); !learnt)
            give_up(learnt.error());
        } else if (auto found = tickets_.find(news.ticket); found != tickets_.end()) {
          found->second->last_heard = now();
          if constexpr (std::is_same_v<News, grant>)
            learn(found->second->opened_, news.life);
          file(*found->second, news);
        }
      },
      *message);
}

void source::lose(line_id, const error& reason) {
  bool was_ready = is_ready();
  if (reason.code == errc::not_found)
    give_up(handle_.id != 0
                ? error{errc::stale_handle, "the publisher was closed; ask for a new handle"}
                : make_failure(errc::not_found, "no publisher there is named '{}'; start it first",
                               handle_.name));
  else
    give_up(reason);
  if (was_ready) // Dialling again tells a lost link from a dead peer.
    state_ = state::idle;
}

void source::give_up(const error& reason) {
  box_.hang_up(std::exchange(line_, 0));
  group_asked_.reset();
  failure_ = blame(reason);
  state_ = state::failed;
  locating_.reset();
  for (auto [id, open] : tickets_)
    if (!open->is_confirmed && !open->failure)
      open->failure = failure_;
}

} // namespace shardwire::sync
