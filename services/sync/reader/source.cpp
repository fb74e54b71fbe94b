#include "shardwire/services/sync/reader/source.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/services/sync/reader/lease.hpp"
#include "shardwire/tensor/plan/quantise_plan.hpp"
#include "shardwire/transport/engine/engine_core.hpp"

namespace shardwire::sync {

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

template <class News>
void source::pass_on(const caf::message& message) {
  if (!message.match_elements<News>())
    return;
  const auto& news = message.get_as<News>(0);
  if (auto found = leases_.find(news.ticket); found != leases_.end()) {
    found->second->note_answer(false);
    found->second->hear(news);
    found->second->changed_();
  }
}

expected<bool> source::reach() {
  if (state_ == state::idle) {
    auto receive = [this](const caf::message& message) {
      pass_on<parked>(message);
      pass_on<ended>(message);
      pass_on<group_state>(message);
    };
    if (!client_)
      client_.emplace(self_, handle_.owner, actor_name(handle_),
                      service_client::handlers{receive, std::bind_front(&source::lose, this)});
    state_ = state::reaching;
    introducing_ = self_.tasks.add(introduce());
    introducing_.on_done([weak = weak_from_this()](const expected<void>& outcome) {
      // An earlier introduction, which was cancelled, may end after the next has begun.
      auto live = weak.lock();
      if (!live || live->state_ != state::reaching || !live->introducing_.done())
        return;
      if (!outcome)
        return live->give_up(outcome.error());
      live->state_ = state::ready;
      live->changed_();
    });
  }
  if (state_ == state::failed)
    return unexpected{failure_};
  return is_ready();
}

/// The destructor cancels it, after which it touches nothing.
future<void> source::introduce() {
  auto asked = now();
  SHARDWIRE_CO_TRY(said, client_->request(describe{}));
  SHARDWIRE_CO_CHECK(learn(asked, said));
  SHARDWIRE_CO_TRY(where, self_.transfers().locate(said.address));
  about_.where = std::move(where);
  co_return {};
}

void source::retry() {
  if (state_ == state::failed)
    state_ = state::idle;
}

void source::mark_outdated() {
  if (state_ != state::ready)
    return;
  state_ = state::idle;
  changed_();
}

std::shared_ptr<source::handle_map> source::handles_of(uint64_t memory_id) {
  constexpr size_t most_memories = 4 * quantised_share::most_batches;
  if (auto found = std::ranges::find(handles_, memory_id, &decltype(handles_)::value_type::first);
      found != handles_.end())
    handles_.splice(handles_.begin(), handles_, found);
  else
    handles_.emplace_front(memory_id, std::make_shared<handle_map>());
  handles_.resize(std::min(handles_.size(), most_memories));
  return handles_.front().second;
}

bool source::may_map_gpu_memory() const {
  return !has_unmappable_gpu_memory_ && self_.transfers().core().options.gpu_ipc;
}

error source::blame(error failure) const {
  failure.peer = to_string(handle_.owner);
  return failure;
}

expected<void> source::learn(moment asked, const description& said) {
  if (said.lease_term <= 0 || said.slot_bytes <= 0)
    return unexpected{unreadable_message()};
  if (said.id != about_.id)
    clock_ = {};
  if (said.id != about_.id || said.catalog_id != about_.catalog_id) {
    SHARDWIRE_TRY(names, names_.decode(said.names));
    SHARDWIRE_TRY(contents, decode_entries(said.entries, std::move(names)));
    about_ = {said.id, said.catalog_id, std::make_shared<catalog>(std::move(contents))};
  }
  life_ = said.life;
  learn(asked, said.life);
  described_ = clock_.latest(said.life.now);
  about_.lease_term = duration{said.lease_term};
  about_.slot_bytes = said.slot_bytes;
  about_.mappable = said.mappable;
  about_.run = said.run;
  about_.is_in_files = said.is_in_files;
  about_.has_deltas = said.has_deltas;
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
  return !is_ready() || neglects_group() || std::ranges::any_of(leases_, [](const auto& entry) {
    return entry.second->is_unanswered();
  });
}

void source::lose(error& reason) {
  bool was_ready = is_ready();
  if (reason.code == errc::not_found && handle_.id == 0)
    reason = make_failure(
        errc::not_found,
        "no publisher there is named '{}'; start one with that `name` in that process first",
        handle_.name);
  else if (reason.code == errc::not_found ||
           (reason.code == errc::stale_handle && reason.peer.empty()))
    reason = {errc::stale_handle,
              "the publisher was closed; keep it alive while it is read, or pass a new publisher's "
              "handle to set_sources"};
  give_up(reason);
  if (was_ready) // Dialling again tells a lost link from a dead peer.
    state_ = state::idle;
}

void source::give_up(const error& reason) {
  group_asked_.reset();
  failure_ = blame(reason);
  state_ = state::failed;
  introducing_.cancel(failure_);
  for (auto [ticket, open] : leases_)
    open->fail(failure_);
  client_.reset();
  changed_();
}

} // namespace shardwire::sync
