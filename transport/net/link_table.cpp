#include "shardwire/transport/net/link_table.hpp"

#include <utility>

#include "shardwire/transport/wire.hpp"

namespace shardwire {
namespace {

const std::string link_purpose = "link";
constexpr std::chrono::milliseconds redial_pause{20};
constexpr std::chrono::seconds longest_flush{3};

} // namespace

void link_table::open(handlers given) {
  handlers_ = std::move(given);
  door_.serve(link_purpose, [this](connection proved) { consider(std::move(proved)); });
}

link_table::entry& link_table::entry_for(const peer_id& peer) {
  auto [found, is_new] = entries_.try_emplace(peer.incarnation);
  auto& one = found->second;
  if (is_new) {
    one.link = std::make_shared<peer_link>(peer);
    one.deadline = timer{loop_, 2 * timeout_, [this, incarnation = peer.incarnation] {
                           drop(incarnation, detail::timed_out(2 * timeout_));
                         }};
  }
  one.link->learn_address(peer);
  return one;
}

link_ptr link_table::link_to(const peer_id& peer) {
  bool is_new = !entries_.contains(peer.incarnation);
  auto& wanted = entry_for(peer);
  if (is_new) // Not at once, so that the caller has the link before it can be lost.
    dial_after(wanted, {});
  return wanted.link;
}

void link_table::connect(const peer_id& peer, callback<link_ptr> done) {
  if (peer.incarnation == door_.self().incarnation)
    return done(link_ptr{});
  if (peer.incarnation != 0) {
    auto link = link_to(peer);
    auto& wanted = entries_.at(peer.incarnation);
    return wanted.is_open ? done(link) : wanted.waiting.push_back(std::move(done));
  }
  // Only a dial can tell who listens there.
  auto dialled = [self = shared_from_this(), known = peer,
                  done = std::move(done)](expected<connection> outcome) mutable {
    if (!outcome)
      return done(unexpected{outcome.error()});
    if (self->is_closing_)
      return done(unexpected{error{errc::cancelled, "the runtime has ended"}});
    known.incarnation = outcome->peer;
    if (known.incarnation != self->door_.self().incarnation)
      self->entry_for(known);
    self->consider(std::move(*outcome));
    self->connect(known, std::move(done));
  };
  door_.dial(peer, link_purpose, std::move(dialled));
}

void link_table::dial_after(entry& wanted, duration pause) {
  wanted.retry = timer{loop_, pause, [this, link = wanted.link] { dial(link); }};
}

void link_table::dial(const link_ptr& link) {
  auto dialled = [self = shared_from_this(), link](expected<connection> outcome) {
    auto found = self->entries_.find(link->incarnation());
    if (found == self->entries_.end())
      return;
    if (outcome)
      return self->consider(std::move(*outcome));
    if (found->second.link != link || found->second.is_open)
      return;
    if (outcome.error().code == errc::unavailable) // Its runtime is still starting.
      self->dial_after(found->second, redial_pause);
    else
      self->drop(link->incarnation(), outcome.error());
  };
  door_.dial(link->address(), link_purpose, dialled);
}

void link_table::consider(connection proved) {
  auto peer = proved.peer;
  if (peer == door_.self().incarnation)
    return;
  auto made = std::make_shared<control_connection>(loop_, std::move(proved.socket));
  auto* key = made.get();
  auto lost = [this, peer, key](const error& reason) { lose_connection(peer, key, reason); };
  made->start([this, peer, key](control_message& message) { return receive(peer, key, message); },
              lost);
  if (peer < door_.self().incarnation) {
    candidates_[key] = {made, timer{loop_, timeout_, [lost] { lost(connection_lost()); }}};
  } else if (auto& wanted = entry_for({peer}); wanted.chosen) {
    made->close();
    // The peer may have lost the chosen connection unnoticed, which writing to it brings out.
    wanted.chosen->send(control_type::ping, {});
  } else {
    choose(wanted, made);
  }
}

void link_table::choose(entry& wanted, connection_ptr chosen) {
  wanted.chosen = std::move(chosen);
  wanted.chosen->send(control_type::hello, encode(door_.self()));
}

bool link_table::receive(uint64_t peer, control_connection* from, control_message& message) {
  if (message.type == control_type::hello) {
    peer_id address;
    return decode(message.payload, address) && address.incarnation == peer &&
           hear_hello(address, from);
  }
  auto found = entries_.find(peer);
  if (found == entries_.end() || found->second.chosen.get() != from || !found->second.is_open)
    return false;
  auto& partial = found->second.partial_frame;
  switch (message.type) {
    case control_type::ping: return true;
    case control_type::goodbye: drop(peer, runtime_gone()); return true;
    case control_type::frame_part: partial += message.payload; return true;
    case control_type::frame_end: {
      auto frame = partial.empty() ? std::move(message.payload)
                                   : std::exchange(partial, {}).append(message.payload);
      return is_closing_ || handlers_.receive(link_ptr{found->second.link}, frame);
    }
    default: return false;
  }
}

bool link_table::hear_hello(const peer_id& peer, control_connection* from) {
  if (auto offered = candidates_.extract(from)) {
    // The peer chooses again only when it has seen the end of the old connection.
    if (auto old = entries_.find(peer.incarnation); old != entries_.end() && old->second.is_open)
      drop(peer.incarnation, connection_lost());
    choose(entry_for(peer), offered.mapped().connection);
  }
  auto& opened = entry_for(peer);
  if (std::exchange(opened.is_open, true))
    return false;
  opened.deadline = {};
  opened.retry = {};
  auto link = opened.link;
  link->open(opened.chosen);
  if (is_closing_)
    opened.chosen->send(control_type::goodbye, {});
  for (const auto& done : std::exchange(opened.waiting, {}))
    done(link);
  return true;
}

void link_table::lose_connection(uint64_t peer, control_connection* lost, const error& reason) {
  if (auto offered = candidates_.extract(lost))
    offered.mapped().connection->close();
  auto found = entries_.find(peer);
  if (found == entries_.end())
    return;
  auto& wanted = found->second;
  if (wanted.chosen && wanted.chosen.get() != lost)
    return;
  if (wanted.is_open || wanted.link->address().endpoints.empty())
    return drop(peer, reason);
  // No frame has been sent yet, so another connection will do.
  wanted.chosen.reset();
  dial_after(wanted, redial_pause);
}

void link_table::drop(uint64_t peer, const error& reason) {
  auto ended = std::move(entries_.extract(peer).mapped());
  ended.link->end();
  if (ended.chosen)
    ended.chosen->close();
  auto named = reason;
  named.peer = to_string(ended.link->address());
  if (!is_closing_)
    handlers_.lose(ended.link, named);
  for (const auto& done : ended.waiting)
    done(unexpected{named});
}

future<void> link_table::close() {
  is_closing_ = true;
  door_.serve(link_purpose, {});
  for (const auto& [peer, one] : entries_)
    if (one.is_open)
      one.chosen->send(control_type::goodbye, {});
  drop_flushed(std::chrono::steady_clock::now() + longest_flush);
  return closed_.get_future();
}

/// Closing a socket that has unread bytes discards what it has not sent, so each must wait its
/// turn.
void link_table::drop_flushed(std::chrono::steady_clock::time_point deadline) {
  bool is_late = std::chrono::steady_clock::now() >= deadline;
  std::vector<uint64_t> flushed;
  for (const auto& [peer, one] : entries_)
    if (is_late || (one.is_open ? one.chosen->is_flushed() : !one.link->has_waiting_frames()))
      flushed.push_back(peer);
  for (auto peer : flushed)
    drop(peer, {errc::cancelled, "the runtime has ended"});
  if (!entries_.empty()) {
    flush_check_ = timer{loop_, std::chrono::milliseconds{1},
                         [self = shared_from_this(), deadline] { self->drop_flushed(deadline); }};
    return;
  }
  flush_check_ = {};
  for (const auto& [key, offered] : std::exchange(candidates_, {}))
    offered.connection->close();
  closed_.set({});
}

} // namespace shardwire
