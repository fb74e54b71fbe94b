#include "shardwire/net/link/link_table.hpp"

#include <algorithm>
#include <utility>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/encoding/wire.hpp"

namespace shardwire {

namespace {

const std::string link_purpose = "link";
constexpr std::chrono::milliseconds redial_pause{20};
constexpr std::chrono::seconds longest_flush{3};
constexpr std::chrono::seconds longest_probe{2};

/// So many links are kept whether they are used or not.
constexpr size_t few_links = 12;

error table_closed() {
  return {errc::cancelled, "the runtime has ended"};
}

} // namespace

link_table::link_table(std::shared_ptr<event_loop> loop, gateway& connections,
                       const settings& options)
    : loop_(std::move(loop)),
      gateway_(connections),
      timeout_(options.connect_timeout),
      frozen_after_(options.frozen_after),
      may_share_memory_(options.transport == "auto" ||
                        std::ranges::count(split(options.transport, ','), "shm") > 0),
      own_(std::make_shared<peer_link>(self(), loop_, frozen_after_)) {}

void link_table::open() {
  own_->id_ = self().incarnation;
  own_->loop_back_ = [loop = loop_.get(), weak = weak_from_this()](std::string message) {
    loop->post([weak, message = std::move(message)]() mutable {
      if (auto self = weak.lock())
        self->deliver(self->own_, std::move(message));
    });
  };
  gateway_.serve(link_purpose, [this](connection proved) { consider(std::move(proved)); });
  gateway_.protect(link_purpose, traffic::control);
  gateway_.serve(probe_purpose, [](const connection&) {});
}

void link_table::serve(topic about, handler reader) {
  handlers_.at(static_cast<size_t>(about)) = std::move(reader);
}

link_table::entry& link_table::entry_for(const peer_id& peer) {
  auto [found, is_new] = entries_.try_emplace(peer.incarnation);
  auto& one = found->second;
  if (is_new) {
    one.link = std::make_shared<peer_link>(peer, loop_, frozen_after_);
    begin_opening(one);
  } else if (std::lock_guard lock{one.link->mutex_}; one.link->address_.endpoints.empty()) {
    one.link->address_ = peer;
  }
  return one;
}

void link_table::begin_opening(entry& wanted) {
  wanted.deadline = {*loop_, 2 * timeout_, [this, peer = wanted.link->incarnation()] {
                       drop(peer, detail::timed_out(2 * timeout_));
                     }};
}

link_ptr link_table::link_to(const peer_id& peer) {
  if (is_closing_ ||
      peer.incarnation == own_->incarnation()) // Once closed, it fails every request.
    return own_;
  bool is_new = !entries_.contains(peer.incarnation);
  auto& wanted = entry_for(peer);
  if (is_new) // Not at once, so that the caller has the link before it can be lost.
    dial_after(wanted, {});
  return wanted.link;
}

link_ptr link_table::find(uint64_t incarnation) const {
  if (incarnation == own_->incarnation())
    return own_;
  auto found = entries_.find(incarnation);
  return found != entries_.end() && found->second.state != phase::opening ? found->second.link
                                                                          : nullptr;
}

void link_table::connect(const peer_id& peer, callback<link_ptr> done) {
  if (is_closing_)
    return done(unexpected{table_closed()});
  if (peer.incarnation != 0) {
    auto link = link_to(peer);
    return find(peer.incarnation)
               ? done(link)
               : entries_.at(peer.incarnation).waiting.push_back(std::move(done));
  }
  // Only a dial can tell who listens there.
  auto dialled = [self = shared_from_this(), known = peer,
                  done = std::move(done)](expected<connection> outcome) mutable {
    if (!outcome || self->is_closing_)
      return done(unexpected{outcome ? table_closed() : outcome.error()});
    known.incarnation = outcome->peer;
    if (known.incarnation != self->own_->incarnation())
      self->entry_for(known).reached = outcome->reached;
    self->consider(std::move(*outcome));
    self->connect(known, std::move(done));
  };
  gateway_.dial(peer, link_purpose, std::move(dialled));
}

future<link_ptr> link_table::connect(const peer_id& peer) {
  promise<link_ptr> result;
  connect(peer, [result](expected<link_ptr> link) { result.set(std::move(link)); });
  return result.get_future();
}

void link_table::dial_after(entry& wanted, duration pause) {
  wanted.retry = {*loop_, pause, [this, weak = std::weak_ptr{wanted.link}] { dial(weak.lock()); }};
}

void link_table::dial(const link_ptr& link) {
  auto dialled = [self = shared_from_this(), link](expected<connection> outcome) {
    auto found = self->entries_.find(link->incarnation());
    if (found == self->entries_.end())
      return;
    auto& wanted = found->second;
    if (outcome) {
      wanted.reached = outcome->reached;
      self->consider(std::move(*outcome));
    } else if (wanted.link == link && wanted.state == phase::opening) {
      self->drop(link->incarnation(), outcome.error());
    }
  };
  gateway_.dial(link->address(), link_purpose, dialled);
}

void link_table::consider(connection proved) {
  auto peer = proved.peer;
  if (peer == own_->incarnation())
    return;
  auto id = proved.id;
  auto made = std::make_shared<framed_connection>(*loop_, std::move(proved));
  if (may_share_memory_)
    made->allow_rings();
  auto* key = made.get();
  auto lost = [this, peer, key](const error& reason) { lose_connection(peer, key, reason); };
  made->start([this, peer, key](framed_message& frame) { return receive(peer, key, frame); }, lost);
  if (peer < own_->incarnation()) {
    candidates_[key] = {made, id, {*loop_, timeout_, [lost] { lost(connection_lost()); }}};
  } else if (auto& wanted = entry_for({peer}); wanted.chosen) {
    made->close();
    // The peer may have lost the chosen connection unnoticed, which writing to it brings out.
    wanted.chosen->send(link_frame::ping, {});
  } else {
    choose(wanted, made, id);
  }
}

void link_table::choose(entry& wanted, connection_ptr chosen, uint64_t id) {
  wanted.chosen = std::move(chosen);
  wanted.chosen_id = id;
  wanted.chosen->send(link_frame::hello, encode(self()));
}

bool link_table::hear_hello(const peer_id& peer, framed_connection* from) {
  auto incarnation = peer.incarnation;
  if (auto offered = candidates_.extract(from)) {
    // The peer chooses again only when it has seen the end of the old connection.
    if (find(incarnation))
      lose_connection(incarnation, entries_.at(incarnation).chosen.get(), connection_lost());
    choose(entry_for(peer), offered.mapped().connection, offered.mapped().id);
  }
  auto& opened = entry_for(peer);
  if (opened.state != phase::opening || opened.chosen.get() != from)
    return false;
  opened.state = phase::open;
  opened.deadline = {};
  opened.retry = {};
  auto link = opened.link;
  link->id_ = opened.chosen_id;
  link->use(opened.chosen);
  link->detector_->start([to = opened.chosen] { to->send(link_frame::ping, {}); },
                         std::bind_front(&link_table::note_frozen, this, incarnation));
  for (const auto& done : std::exchange(opened.waiting, {}))
    done(link);
  offer_to_close_unused();
  return true;
}

bool link_table::receive(uint64_t peer, framed_connection* from, framed_message& frame) {
  if (peer_id address; frame.type == link_frame::hello)
    return decode(frame.payload, address) && address.incarnation == peer &&
           hear_hello(address, from);
  auto found = entries_.find(peer);
  if (found == entries_.end() || found->second.chosen.get() != from ||
      found->second.state == phase::opening)
    return false;
  auto& one = found->second;
  one.link->detector_->note_answer();
  uint64_t received = 0;
  switch (frame.type) {
    case link_frame::data: return receive_data(one, std::move(frame.payload));
    case link_frame::acknowledgement:
      return decode(frame.payload, received) && one.link->acknowledge(received);
    case link_frame::ping: from->send(link_frame::pong, {}); return true;
    case link_frame::pong: return true;
    case link_frame::idle: return decode(frame.payload, received) && hear_offer(one, received);
    case link_frame::busy:
      one.state = one.state == phase::ending ? one.state : phase::open;
      one.link->use(one.chosen);
      return true;
    case link_frame::goodbye: drop(peer, runtime_gone()); return true;
    default: return false;
  }
}

bool link_table::receive_data(entry& from, std::string frame) {
  if (from.state == phase::idle)
    from.state = phase::idle_in_use;
  std::optional<std::string> message;
  if (!from.incoming.take(std::move(frame), message))
    return false;
  if (from.incoming.should_acknowledge())
    from.chosen->send(link_frame::acknowledgement, encode(from.incoming.received_bytes()));
  return !message || deliver(link_ptr{from.link}, std::move(*message));
}

bool link_table::deliver(const link_ptr& from, std::string message) {
  uint8_t about = 0;
  peer_link::kind what{};
  uint64_t request = 0;
  if (!take_suffix(message, about, what, request) || about >= topic_count)
    return false;
  if (is_closing_)
    return true;
  if (what == peer_link::kind::message) {
    if (const auto& receive = handlers_[about].receive)
      return receive(from, request, message);
    if (request != 0)
      from->reply(topic{about}, request,
                  unexpected{error{errc::unavailable, "its runtime is still starting; try again"}});
    return true;
  }
  expected<std::string> answer = unexpected{error{}};
  if (what == peer_link::kind::reply)
    answer = std::move(message);
  else if (!decode(message, answer.error()))
    return false;
  if (auto open = from->requests_.extract(request))
    open.mapped().answered(std::move(answer));
  return true;
}

void link_table::note_frozen(uint64_t peer, error reason) {
  auto link = entries_.at(peer).link;
  reason.peer = to_string(link->address());
  link->fail_requests([](const auto& one) { return one.watch != nullptr; }, reason);
  for (const auto& one : handlers_)
    if (one.note_frozen)
      one.note_frozen(link, reason);
  // Otherwise the messages to a frozen peer would pile up without a bound.
  if (link->unsent_bytes() > 0 && find(peer) == link)
    drop(peer, {errc::peer_lost, reason.cause});
}

bool link_table::is_unused(const entry& one) {
  for (const auto& reader : handlers_)
    if (reader.release)
      reader.release(one.link);
  return one.link.use_count() == 1 && one.link->requests_.empty() && one.link->unsent_bytes() == 0;
}

void link_table::offer_to_close_unused() {
  if (entries_.size() <= std::max(next_sweep_, few_links) || is_closing_)
    return;
  next_sweep_ = entries_.size() + entries_.size() / 8;
  for (auto& [peer, one] : entries_)
    if (one.state == phase::open && is_unused(one)) {
      one.state = phase::idle;
      one.link->use(nullptr);
      one.chosen->send(link_frame::idle, encode(one.incoming.received_bytes()));
    }
}

bool link_table::hear_offer(entry& from, uint64_t received) {
  auto has_all_arrived = [&link = *from.link, received] {
    std::lock_guard lock{link.mutex_};
    return link.outgoing_.sent_bytes() == received;
  };
  if (!is_closing_ && is_unused(from) && has_all_arrived())
    drop(from.link->incarnation(), connection_lost());
  else
    from.chosen->send(link_frame::busy, {});
  return true;
}

void link_table::lose_connection(uint64_t peer, framed_connection* lost, const error& reason) {
  if (auto offered = candidates_.extract(lost))
    offered.mapped().connection->close();
  auto found = entries_.find(peer);
  if (found == entries_.end() || (found->second.chosen && found->second.chosen.get() != lost))
    return;
  auto& wanted = found->second;
  if (wanted.state == phase::idle && !is_unused(wanted)) {
    // The peer has taken the offer. The link's new users have sent nothing yet.
    wanted.chosen->close();
    wanted.link->detector_->stop();
    wanted.link->id_ = 0;
    wanted.incoming = {};
    wanted.state = phase::opening;
    begin_opening(wanted);
    std::lock_guard lock{wanted.link->mutex_};
    wanted.link->outgoing_.restart_window();
  }
  if (wanted.state != phase::opening || wanted.link->address().endpoints.empty())
    return drop(peer, reason);
  // No message has been sent yet, so another connection will do.
  wanted.chosen.reset();
  dial_after(wanted, redial_pause);
}

void link_table::drop(uint64_t peer, error reason) {
  auto ended = std::move(entries_.extract(peer).mapped());
  next_sweep_ = std::min(next_sweep_, entries_.size() + entries_.size() / 8);
  auto address = ended.link->address();
  reason.peer = to_string(address);
  auto requests = ended.link->end(reason);
  if (ended.chosen)
    ended.chosen->close();
  for (const auto& one : handlers_)
    if (one.lose && !is_closing_)
      one.lose(ended.link, reason);
  for (const auto& done : ended.waiting)
    done(unexpected{reason});
  if (requests.empty())
    return;
  if (ended.reached)
    address = {peer, {*ended.reached}};
  // A dial that was accepted and then hung up on may have met a process that was just ending.
  bool was_never_there = ended.state == phase::opening && reason.code != errc::peer_lost;
  auto proof = was_never_there || reason.is_peer_gone || is_closing_
                   ? future<bool>::of(reason.is_peer_gone)
                   : with_deadline(prove_death(gateway_, address), longest_probe, reason);
  probes_.add(proof).on_done([requests, reason](const expected<bool>& is_gone) mutable {
    reason.is_peer_gone = is_gone.value_or(false);
    for (const auto& [number, one] : requests)
      one.answered(unexpected{reason});
  });
}

future<void> link_table::close() {
  if (!std::exchange(is_closing_, true)) {
    gateway_.serve(link_purpose, {});
    gateway_.serve(probe_purpose, {});
    probes_.cancel(table_closed());
    for (const auto& [number, one] : own_->end(table_closed()))
      one.answered(unexpected{table_closed()});
    for (const auto& [peer, one] : entries_)
      one.link->fail_requests([](const auto&) { return true; }, table_closed());
    closed_ = drop_when_flushed();
  }
  return observe(*closed_);
}

/// Closing a socket that has unread bytes discards what it has not sent, so each waits its turn.
future<void> link_table::drop_when_flushed() {
  auto self = shared_from_this();
  for (auto deadline = now() + longest_flush; !entries_.empty();) {
    std::vector<uint64_t> flushed;
    for (auto& [peer, one] : entries_) {
      bool has_sent_all = one.link->unsent_bytes() == 0;
      if (has_sent_all && one.state != phase::opening &&
          std::exchange(one.state, phase::ending) != phase::ending)
        one.chosen->send(link_frame::goodbye, {});
      if (now() >= deadline ||
          (one.state == phase::ending ? one.chosen->is_flushed() : has_sent_all))
        flushed.push_back(peer);
    }
    for (auto peer : flushed)
      drop(peer, table_closed());
    if (!entries_.empty())
      SHARDWIRE_CO_CHECK(sleep_for(std::chrono::milliseconds{1}));
  }
  for (const auto& [key, offered] : std::exchange(candidates_, {}))
    offered.connection->close();
  handlers_ = {};
  co_return {};
}

} // namespace shardwire
