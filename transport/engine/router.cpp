#include "shardwire/transport/engine/router.hpp"

#include <algorithm>

#include "shardwire/base/encoding/wire.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/transport/rdma/devices.hpp"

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
  auto name = backends_[backend]->name();
  auto line = fmt::format("{} to {} failed ({}); going on over {}", name, to_string(peer),
                          cause.cause, backends_[backend + 1]->name());
  // The first transfer that takes TCP in place of RDMA warns of that.
  is_rdma(name) ? context_.log.info(line) : context_.log.warn(line);
}

bool router::needs_fence(const peer_id& peer) const {
  auto found = peers_.find(peer.incarnation);
  return found != peers_.end() && !found->second.unfenced.empty();
}

void router::fence(const peer_id& peer, callback<void> done) {
  auto ids = state_of(peer.incarnation).unfenced;
  call(peer,
       {service_request::fence, encode(ids),
        [this, incarnation = peer.incarnation, ids, done = std::move(done)](const auto& reply) {
          if (reply || reply.error().code == errc::stale_handle)
            for (auto id : ids)
              std::erase(state_of(incarnation).unfenced, id);
          done(reply.map([](const service_reply&) {}));
        }});
}

void router::note_unfenced(uint64_t incarnation, uint64_t session) {
  state_of(incarnation).unfenced.push_back(session);
}

void router::call(const peer_id& peer, service_call request) {
  links_.connect(peer, [request = std::move(request)](const expected<link_ptr>& link) {
    if (!link)
      return request.done(unexpected{link.error()});
    if (request.sending && !request.sending())
      return;
    (*link)
        ->request(topic::engine, request.payload + encode(request.type), peer_link::if_frozen::wait)
        .on_done([done = request.done](const expected<std::string>& bytes) {
          done(bytes.and_then(decode_as<service_reply>));
        });
  });
}

void router::release(uint64_t incarnation) {
  auto found = peers_.find(incarnation);
  for (const auto& one : found != peers_.end() ? found->second.slots : std::vector<slot>{})
    if (one.open)
      one.open->close(connection_lost());
}

void router::forget_if_unused(uint64_t incarnation) {
  auto found = peers_.find(incarnation);
  if (found == peers_.end())
    return;
  auto& state = found->second;
  if (std::any_of(state.slots.begin(), state.slots.end(),
                  [](const slot& one) { return one.open || one.connecting; }))
    return;
  state.slots.clear();
  if (state.unfenced.empty())
    peers_.erase(found);
}

void router::close(const error& reason) {
  closed_ = reason;
  std::vector<std::shared_ptr<channel>> channels;
  for (const auto& [incarnation, state] : peers_)
    for (const auto& one : state.slots)
      if (one.open)
        channels.push_back(one.open);
  for (const auto& one : channels)
    one->close(reason);
}

} // namespace shardwire
