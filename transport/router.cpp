#include "shardwire/transport/router.hpp"

#include <algorithm>

#include "shardwire/tensor/fail.hpp"
#include "shardwire/transport/wire.hpp"

namespace shardwire {
namespace {

constexpr size_t max_lost_channels = 4096;
constexpr std::chrono::seconds shortest_probe_interval{5};
constexpr std::chrono::seconds longest_probe_interval{300};

} // namespace

router::peer_state& router::state_of(uint64_t incarnation) {
  auto& state = peers_[incarnation];
  state.slots.resize(backends_.size());
  return state;
}

void router::with_channel(const peer_id& peer, size_t backend,
                          callback<std::shared_ptr<channel>> done) {
  if (closed_)
    return done(unexpected{*closed_});
  auto& entry = state_of(peer.incarnation).slots[backend];
  if (entry.open)
    return done(entry.open);
  if (auto reason = entry.unavailable) {
    // In the background, so that transfers do not wait for a link that is still down.
    if (backends_[backend]->may_recover() && entry.next_probe <= std::chrono::steady_clock::now())
      connect(peer, backend);
    return done(unexpected{*reason});
  }
  entry.waiting.push_back(std::move(done));
  connect(peer, backend);
}

void router::connect(const peer_id& peer, size_t backend) {
  if (!std::exchange(state_of(peer.incarnation).slots[backend].connecting, true))
    backends_[backend]->connect(
        peer, [this, peer, backend](const auto& made) { connected(peer, backend, made); });
}

void router::connected(const peer_id& peer, size_t backend,
                       const expected<std::shared_ptr<channel>>& made) {
  auto& entry = state_of(peer.incarnation).slots[backend];
  auto waiting = std::exchange(entry.waiting, {});
  bool had_worked = std::erase(lost_, std::pair{peer.incarnation, backend}) > 0;
  entry.connecting = false;
  entry.probe_interval =
      made ? std::chrono::seconds{}
           : std::clamp(2 * entry.probe_interval, shortest_probe_interval, longest_probe_interval);
  entry.next_probe = std::chrono::steady_clock::now() + entry.probe_interval;
  if (made && closed_) {
    (*made)->close(*closed_);
  } else if (made) {
    ++connections_;
    entry.open = *made;
    entry.unavailable.reset();
    if (peer.incarnation != context_.door.self().incarnation) // Only the loop finds overlaps.
      shortcuts.add(peer.incarnation, backend, entry.open->make_shortcut());
    context_.log.info(
        fmt::format("reaching {} over {}", to_string(peer), backends_[backend]->name()));
    entry.open->on_closed = [this, incarnation = peer.incarnation, backend](uint64_t unfenced) {
      auto& state = state_of(incarnation);
      shortcuts.remove(incarnation, backend);
      state.slots[backend].open.reset();
      lost_.emplace_back(incarnation, backend);
      if (lost_.size() > max_lost_channels)
        lost_.pop_front();
      if (unfenced != 0)
        state.unfenced.push_back(unfenced);
      forget_if_unused(incarnation);
    };
  } else if (made.error().code == errc::unavailable) {
    entry.unavailable = made.error();
    if (had_worked)
      note_failover(peer, backend, made.error());
    else if (backends_[backend]->name() != "local")
      context_.log.info(fmt::format("no {} to {}: {}", backends_[backend]->name(), to_string(peer),
                                    made.error().cause));
  }
  for (auto& done : waiting) {
    if (made)
      with_channel(peer, backend, std::move(done)); // An earlier one may have broken it.
    else
      done(made);
  }
  forget_if_unused(peer.incarnation);
}

void router::note_failover(const peer_id& peer, size_t backend, const error& cause) {
  if (backend + 1 == backends_.size())
    return;
  ++failovers_;
  context_.log.warn(fmt::format("{} to {} failed ({}); going on over {}",
                                backends_[backend]->name(), to_string(peer), cause.cause,
                                backends_[backend + 1]->name()));
}

bool router::needs_fence(const peer_id& peer) const {
  auto found = peers_.find(peer.incarnation);
  return found != peers_.end() && !found->second.unfenced.empty();
}

void router::fence(const peer_id& peer, callback<void> done) {
  auto ids = state_of(peer.incarnation).unfenced;
  call(peer,
       {control_type::fence, encode(ids),
        [this, incarnation = peer.incarnation, ids, done = std::move(done)](const auto& reply) {
          if (reply || reply.error().code == errc::stale_handle)
            for (auto id : ids)
              std::erase(state_of(incarnation).unfenced, id);
          done(reply.map([](const service_reply&) {}));
        }});
}

void router::call(const peer_id& peer, service_client::call request) {
  if (closed_)
    return request.done(unexpected{*closed_});
  auto& service = state_of(peer.incarnation).service;
  if (!service)
    service =
        std::make_shared<service_client>(context_, peer, [this, incarnation = peer.incarnation] {
          state_of(incarnation).service.reset();
          forget_if_unused(incarnation);
        });
  auto kept = service; // A dial that fails at once resets the entry.
  kept->request(std::move(request));
}

expected<std::shared_ptr<staging::borrower>> router::borrower_of(const peer_id& peer) {
  if (closed_)
    return unexpected{*closed_};
  auto& known = state_of(peer.incarnation).borrower;
  if (!known)
    known = staging::borrower::open(context_, peer,
                                    [this, incarnation = peer.incarnation](uint64_t unfenced) {
                                      auto& state = state_of(incarnation);
                                      state.borrower.reset();
                                      if (unfenced != 0)
                                        state.unfenced.push_back(unfenced);
                                      forget_if_unused(incarnation);
                                    });
  return known;
}

void router::forget_if_unused(uint64_t incarnation) {
  auto found = peers_.find(incarnation);
  if (found == peers_.end())
    return;
  auto& state = found->second;
  if (state.borrower || std::any_of(state.slots.begin(), state.slots.end(),
                                    [](const slot& one) { return one.open || one.connecting; }))
    return;
  state.slots.clear();
  if (!state.service && state.unfenced.empty())
    peers_.erase(found);
}

void router::close(const error& reason) {
  closed_ = reason;
  std::vector<std::shared_ptr<channel>> channels;
  std::vector<std::shared_ptr<service_client>> services;
  std::vector<std::shared_ptr<staging::borrower>> borrowers;
  for (const auto& [incarnation, state] : peers_) {
    if (state.borrower)
      borrowers.push_back(state.borrower);
    if (state.service)
      services.push_back(state.service);
    for (const auto& one : state.slots)
      if (one.open)
        channels.push_back(one.open);
  }
  for (const auto& one : channels)
    one->close(reason);
  for (const auto& one : borrowers)
    one->close(reason);
  for (const auto& one : services)
    one->close(reason);
}

} // namespace shardwire
