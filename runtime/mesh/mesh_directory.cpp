#include "shardwire/runtime/mesh/mesh_directory.hpp"

#include <set>

#include <fmt/format.h>

#include "shardwire/base/fail.hpp"
#include "shardwire/runtime/calls/gather.hpp"
#include "shardwire/runtime/calls/liveness.hpp"

namespace shardwire {

std::string rank_name(const mesh_shape& shape, int64_t rank) {
  return shape.sizes.size() < 2 ? fmt::format("rank {}", rank)
                                : fmt::format("rank {} ({})", rank, coordinates_text(shape, rank));
}

mesh_directory::mesh_directory(std::shared_ptr<rpc_endpoint> through, std::shared_ptr<logger> logs,
                               mesh_record about, duration patience)
    : calls(std::move(through)),
      log(std::move(logs)),
      record(std::move(about)),
      frozen_after(patience),
      states_(record.shape.ranks()),
      versions_(record.keepers.size()) {
  for (int64_t rank = 0; rank < std::ssize(states_); ++rank) {
    states_[rank].rank = rank;
    if (record.keepers.empty()) {
      states_[rank].address = record.processes[rank];
      states_[rank].host = record.processes[rank].endpoints.front().host;
    }
  }
}

void mesh_directory::watch_keepers() {
  if (!is_watching_keepers_.exchange(true))
    calls->loop().post([self = shared_from_this()] {
      for (size_t keeper = 0; keeper < self->record.keepers.size(); ++keeper)
        self->poll(keeper, 0);
    });
}

/// On the loop. A keeper answers once it has something newer than `version`.
future<json> mesh_directory::ask_states(size_t keeper, int64_t version) {
  auto asked = calls->ask(record.keepers[keeper], keeper_service, "states", version);
  asked.on_done([self = shared_from_this(), keeper](const expected<json>& said) {
    auto news = said.and_then(value_as<keeper_news>);
    if (news && (news->version > self->versions_[keeper] || self->losses_.erase(keeper) > 0)) {
      self->losses_.erase(keeper);
      self->versions_[keeper] = news->version;
      for (const auto& one : news->ranks)
        if (one.rank >= 0 && one.rank < self->record.shape.ranks())
          self->update(one);
    } else if (!news && news.error().code != errc::cancelled) {
      self->lose(keeper, news.error());
    }
    self->wake_waiters();
  });
  return asked;
}

void mesh_directory::poll(size_t keeper, int64_t version) {
  ask_states(keeper, version)
      .on_done([self = shared_from_this(), keeper](const expected<json>& said) {
        auto loss = self->losses_.find(keeper);
        if (said && loss == self->losses_.end())
          self->poll(keeper, self->versions_[keeper]);
        else if (loss != self->losses_.end() && !loss->second.is_peer_gone && !self->is_closed_)
          self->retries_[keeper] = {self->calls->loop(), std::chrono::seconds{2},
                                    [self, keeper] { self->poll(keeper, 0); }};
      });
}

future<void> mesh_directory::refresh(const dims& ranks) {
  watch_keepers();
  promise<void> result;
  calls->loop().post([self = shared_from_this(), ranks, result] {
    std::set<size_t> keepers;
    for (auto rank : self->record.keepers.empty() ? dims{} : ranks)
      keepers.insert(self->record.keeper_of(rank));
    std::vector<future<json>> pending;
    for (auto keeper : keepers)
      if (!self->losses_.contains(keeper))
        pending.push_back(self->ask_states(keeper, 0));
    gather(pending).on_done([result](const auto&) { result.set({}); });
  });
  return result.get_future();
}

void mesh_directory::in_turn(const dims& ranks, task work) {
  watch_keepers();
  dims absent;
  if (!record.keepers.empty()) {
    std::lock_guard lock{mutex_};
    for (auto rank : ranks)
      if (states_[rank].phase != rank_phase::running || !states_[rank].address)
        absent.push_back(rank);
  }
  if (absent.empty() && queue_.empty())
    return work();
  auto next = queue_.emplace_back(std::make_shared<turn>(turn{std::move(work), absent.empty()}));
  auto release = [self = shared_from_this(), weak = std::weak_ptr{next}] {
    if (auto waiting = weak.lock()) {
      waiting->is_due = true;
      self->take_turns();
    }
  };
  // A keeper that has stalled must not hold up the calls to other hosts for long.
  if (std::all_of(absent.begin(), absent.end(),
                  [&](auto rank) { return versions_[record.keeper_of(rank)] > 0; }))
    next->patience = {calls->loop(), std::chrono::milliseconds{500}, release};
  refresh(absent).on_done(
      [self = shared_from_this(), release](const auto&) { self->calls->loop().post(release); });
}

void mesh_directory::take_turns() {
  while (!queue_.empty() && queue_.front()->is_due) {
    auto next = std::move(queue_.front());
    queue_.pop_front();
    next->work();
  }
}

void mesh_directory::lose(size_t keeper, const error& reason) {
  losses_[keeper] = reason;
  for (int64_t rank = 0; rank < record.shape.ranks(); ++rank)
    if (auto known = state(rank); record.keeper_of(rank) == keeper && !known.has_ended()) {
      known.phase = rank_phase::lost;
      update(known);
    }
}

void mesh_directory::watch_processes() {
  calls->loop().post([self = shared_from_this()] {
    if (std::exchange(self->is_watching_processes_, true))
      return;
    for (int64_t rank = 0; rank < std::ssize(self->record.processes); ++rank)
      watch_liveness(self->calls, self->record.processes[rank], [self, rank](liveness found) {
        auto known = self->state(rank);
        auto phase = found == liveness::answering ? rank_phase::running
                     : found == liveness::frozen  ? rank_phase::frozen
                                                  : rank_phase::lost;
        if (std::exchange(known.phase, phase) != phase)
          self->update(known);
        self->wake_waiters();
        return true;
      });
  });
}

rank_state mesh_directory::state(int64_t rank) const {
  std::lock_guard lock{mutex_};
  return states_[rank];
}

void mesh_directory::learn(int64_t rank, int64_t generation, const peer_id& address) {
  std::lock_guard lock{mutex_};
  auto& known = states_[rank];
  if (generation > known.generation ||
      (generation == known.generation && known.phase == rank_phase::running && !known.address))
    known = {rank, rank_phase::running, generation, known.host, known.pid, address};
}

void mesh_directory::update(const rank_state& news) {
  {
    std::lock_guard lock{mutex_};
    auto& known = states_[news.rank];
    if (news.generation < known.generation)
      return;
    auto address = news.generation == known.generation ? known.address : std::nullopt;
    known = news;
    if (!known.address)
      known.address = address;
  }
  for (const auto& changed : listeners_)
    changed(news);
}

void mesh_directory::listen(listener changed) {
  watch_keepers();
  watch_processes();
  calls->loop().post([self = shared_from_this(), changed = std::move(changed)] {
    if (self->is_closed_)
      return;
    self->listeners_.push_back(changed);
    for (int64_t rank = 0; rank < self->record.shape.ranks(); ++rank)
      if (auto known = self->state(rank); known.phase != rank_phase::running)
        changed(known);
  });
}

future<void> mesh_directory::when(condition is_met, duration timeout,
                                  std::function<expected<void>()> late) {
  watch_keepers();
  promise<void> result;
  calls->loop().post(
      [=, self = shared_from_this(), is_met = std::move(is_met), late = std::move(late)] {
        if (self->is_closed_)
          return;
        if (auto outcome = is_met())
          return result.set(*outcome);
        self->waiters_.push_back(
            {is_met, result, timer{self->calls->loop(), timeout, [self, result, late] {
                                     result.set(late());
                                     self->wake_waiters();
                                   }}});
      });
  return result.get_future();
}

void mesh_directory::wake_waiters() {
  waiters_.remove_if([](const waiter& one) {
    if (auto outcome = one.result.get_future().done() ? std::nullopt : one.is_met())
      one.result.set(*outcome);
    return one.result.get_future().done();
  });
}

expected<peer_id> mesh_directory::address_of(int64_t rank) const {
  std::lock_guard lock{mutex_};
  const auto& known = states_[rank];
  // A keeper takes no part in calls, so its silence is no reason not to try its ranks.
  auto loss = known.phase == rank_phase::lost && !record.keepers.empty()
                  ? losses_.find(record.keeper_of(rank))
                  : losses_.end();
  bool has_silent_keeper = loss != losses_.end() && loss->second.code == errc::deadline;
  if ((known.phase != rank_phase::running && !has_silent_keeper) || !known.address)
    return unexpected{absence(known)};
  return *known.address;
}

error mesh_directory::absence(const rank_state& known) const {
  auto cause = "it " + known.describe();
  auto loss = record.keepers.empty() ? losses_.end() : losses_.find(record.keeper_of(known.rank));
  if (known.phase == rank_phase::lost && loss != losses_.end())
    cause += fmt::format(" with its host's keeper: {}", loss->second.cause);
  else if (known.phase == rank_phase::running)
    cause += "; wait until it is ready, or have its program call join_mesh";
  else if (known.phase != rank_phase::restarting)
    cause += record.keepers.empty() ? "; see its launcher's output"
                                    : "; respawn it, or use a slice without it";
  error failure{known.phase == rank_phase::frozen ? errc::deadline : errc::peer_lost, cause,
                rank_name(record.shape, known.rank)};
  // A rank that was lost with its keeper may still run. With no keepers, only proof makes it lost.
  failure.is_peer_gone = known.phase == rank_phase::lost
                             ? record.keepers.empty()
                             : known.has_ended() || known.phase == rank_phase::restarting;
  return failure;
}

void mesh_directory::explain(int64_t rank, const peer_id& address, error failure,
                             std::function<void(error)> done) {
  bool is_about_it = failure.peer == to_string(address);
  if (!failure.peer.empty() && !is_about_it) {
    failure.cause = fmt::format("peer {}: {}", failure.peer, failure.cause);
    failure.is_peer_gone = false; // That was about another process than this rank.
  }
  failure.peer = rank_name(record.shape, rank);
  if (!is_about_it || record.keepers.empty() ||
      (failure.code != errc::peer_lost && failure.code != errc::stale_handle))
    return done(std::move(failure));
  auto is_known = [this, rank, address, failure]() -> std::optional<expected<void>> {
    auto known = state(rank);
    if (known.phase != rank_phase::running)
      return unexpected{absence(known)};
    if (!known.address || known.address->incarnation != address.incarnation) {
      auto restarted = proof_of_end(errc::peer_lost, "it was restarted; call again");
      restarted.peer = failure.peer;
      return unexpected{restarted};
    }
    return std::nullopt;
  };
  when(is_known, std::chrono::milliseconds{250}, [failure] {
    return unexpected{failure};
  }).on_done([done = std::move(done)](const expected<void>& why) { done(why.error()); });
}

future<call_results> mesh_directory::confirm_broadcasts() {
  std::vector<future<json>> pending;
  for (auto [rank, count] : open_broadcasts)
    if (auto address = address_of(rank); address && count > 0) // Calls arrive in order.
      pending.push_back(calls->ask(*address, process_service, "ping"));
  return gather(pending);
}

void mesh_directory::note_failed_broadcast(const std::string& actor, int64_t rank,
                                           const error& failure) {
  log->warn(to_string(failure));
  failed_broadcasts_.try_emplace({actor, rank}, failure);
  auto news = state(rank);
  news.failed_broadcast = failure;
  for (const auto& changed : listeners_)
    changed(news);
}

expected<json> mesh_directory::with_failed_broadcast(const std::string& actor, int64_t rank,
                                                     expected<json> result) {
  auto found = failed_broadcasts_.empty() ? failed_broadcasts_.end()
                                          : failed_broadcasts_.find({actor, rank});
  // A call's own failure comes first, and the broadcast's waits for the next call.
  if (!result || found == failed_broadcasts_.end())
    return result;
  auto failure = std::move(failed_broadcasts_.extract(found).mapped());
  failure.cause = "this call ran, but before it " + failure.cause;
  failure.is_peer_gone = false; // It has just answered.
  return unexpected{std::move(failure)};
}

void mesh_directory::forget_failed_broadcasts(const std::string& actor, const dims& ranks) {
  calls->loop().post([self = shared_from_this(), actor,
                      ranks = std::set<int64_t>{ranks.begin(), ranks.end()}] {
    std::erase_if(self->failed_broadcasts_, [&](const auto& entry) {
      return (actor.empty() || entry.first.first == actor) && ranks.contains(entry.first.second);
    });
  });
}

void mesh_directory::close() {
  is_closed_ = true;
  auto ended = std::exchange(waiters_, {});
  auto dropped = std::exchange(queue_, {});
  retries_.clear();
  listeners_.clear();
}

} // namespace shardwire
