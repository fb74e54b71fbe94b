#include "shardwire/runtime/calls/outbox.hpp"

#include "shardwire/tensor/fail.hpp"
#include "shardwire/tensor/text.hpp"

namespace shardwire::calls {
namespace {

using namespace std::chrono_literals;

constexpr int ticks_until_frozen = 10;
constexpr int64_t cost_of_a_call = 256;
constexpr auto tree_patience = 500ms;
constexpr auto probe_patience = 2s;
constexpr int max_probes = 4;

uint64_t key_of(const peer_id& peer) {
  return peer.incarnation != 0 ? peer.incarnation : std::hash<std::string>{}(to_string(peer));
}

std::string frame_of(uint64_t session, uint64_t number, std::span<const stop> onward,
                     const std::string& letter) {
  return encode(session, number, std::vector<stop>{onward.begin(), onward.end()}, letter);
}

} // namespace

void outbox::send(std::span<const peer_id> callees, std::string letter,
                  const answer_handler& answered) {
  auto handler = std::make_shared<const answer_handler>(answered);
  auto shared = std::make_shared<const std::string>(std::move(letter));
  auto cost = std::ssize(*shared) + cost_of_a_call;
  bool is_large = std::ssize(callees) > options_.fan_out;
  // A second more for each 10 MB, so that a large call is not sent to everyone for being slow.
  auto due = std::chrono::steady_clock::now() + tree_patience + cost * 100ns;
  std::vector<stop> stops;
  for (size_t i = 0; i < callees.size(); ++i) {
    if (closed_) {
      answered(i, {closed_});
      continue;
    }
    auto& to = line_to(callees[i]);
    if (to.open_bytes > 0 && to.open_bytes + cost > options_.call_queue) {
      answered(i, {make_failure(
                      errc::limit,
                      "{} calls of {} are still open there; wait for them, or raise call_queue",
                      to.open.size(), format_bytes(to.open_bytes))});
      continue;
    }
    auto number = ++to.last_number;
    to.open[number] = {handler, i, cost};
    to.open_bytes += cost;
    if (is_large && to.link) {
      to.unconfirmed[number] = {shared, due};
      stops.push_back({to.peer, to.session, number});
    } else {
      transmit(to, frame_of(0, number, {}, *shared));
    }
  }
  forward(stops, *shared);
  if (!stops.empty() && !resender_)
    resend({});
  watch();
}

void outbox::forward(std::span<const stop> stops, const std::string& letter) {
  for (size_t branches = options_.fan_out; !stops.empty() && !closed_; --branches) {
    auto branch = stops.first((stops.size() + branches - 1) / branches);
    stops = stops.subspan(branch.size());
    auto& to = line_to(branch.front().peer);
    auto queued = to.link ? to.link->unsent_bytes() : to.unsent.size() * letter.size();
    if (static_cast<int64_t>(queued) <= options_.call_queue)
      transmit(to,
               frame_of(branch.front().session, branch.front().number, branch.subspan(1), letter));
  }
}

outbox::line& outbox::line_to(const peer_id& peer) {
  auto [found, is_new] = lines_.try_emplace(key_of(peer));
  if (is_new) {
    found->second.peer = peer;
    // Posted, so that no failure is reported in the middle of a `send`.
    loop_.post([self = shared_from_this(), peer] {
      if (!self->closed_)
        self->door_.dial(peer, purpose, [self, key = key_of(peer)](expected<connection> dialled) {
          self->connect(key, std::move(dialled));
        });
    });
  }
  return found->second;
}

void outbox::connect(uint64_t key, expected<connection> dialled) {
  if (closed_)
    return;
  if (!dialled)
    return drop(key, dialled.error());
  auto& to = lines_.at(key);
  to.session = dialled->id;
  to.reached = {dialled->peer, {dialled->reached}};
  to.link = std::make_shared<control_connection>(loop_, std::move(dialled->socket));
  to.link->start([this, key](const control_message& message) { return hear(key, message); },
                 [this, key](const error& reason) { lose(key, reason); });
  for (auto& frame : std::exchange(to.unsent, {}))
    transmit(to, std::move(frame));
}

void outbox::transmit(line& to, std::string frame) {
  if (to.link)
    to.link->send(control_type::call, frame);
  else
    to.unsent.push_back(std::move(frame));
}

bool outbox::hear(uint64_t key, const control_message& message) {
  auto& from = lines_.at(key);
  uint64_t received = 0;
  uint64_t number = 0;
  answer said;
  if (!(message.type == control_type::answer ? decode(message.payload, received, number, said)
                                             : decode(message.payload, received)))
    return false;
  from.silent_ticks = 0;
  from.unconfirmed.erase(from.unconfirmed.begin(), from.unconfirmed.upper_bound(received));
  if (auto ended = from.open.extract(number)) {
    const auto& [answered, callee, cost] = ended.mapped();
    from.open_bytes -= cost;
    (*answered)(callee, std::move(said));
  }
  return true;
}

outbox::line outbox::remove_line(uint64_t key) {
  auto ended = std::move(lines_.extract(key).mapped());
  if (ended.link)
    ended.link->close();
  if (resender_)
    resend(moment::max());
  return ended;
}

void outbox::fail_calls(const line& ended, error reason) {
  reason.peer = to_string(ended.peer);
  for (const auto& [number, one] : ended.open)
    (*one.answered)(one.callee, {reason});
}

void outbox::drop(uint64_t key, error reason) {
  fail_calls(remove_line(key), std::move(reason));
}

void outbox::lose(uint64_t key, const error& reason) {
  auto ended = remove_line(key);
  if (ended.open.empty())
    return;
  auto session = ended.session;
  lost_[session] = {std::move(ended), reason, 0,
                    timer{loop_, probe_patience, [this, session] { conclude(session, false); }}};
  probe(session);
}

void outbox::probe(uint64_t session) {
  auto dialled = [self = shared_from_this(), session](const expected<connection>& outcome) {
    auto found = self->lost_.find(session);
    if (found == self->lost_.end())
      return;
    bool is_gone = !outcome && outcome.error().is_peer_gone;
    // The port of a dying process may accept one more connection, and then reset it.
    if (outcome || is_gone || ++found->second.dials == max_probes)
      return self->conclude(session, is_gone);
    found->second.pause = timer{self->loop_, 10ms * (1 << found->second.dials),
                                [own = self.get(), session] { own->probe(session); }};
  };
  door_.dial(lost_.at(session).ended.reached, purpose, dialled);
}

void outbox::conclude(uint64_t session, bool is_peer_gone) {
  auto lost = std::move(lost_.extract(session).mapped());
  lost.reason.is_peer_gone = is_peer_gone;
  fail_calls(lost.ended, lost.reason);
}

void outbox::resend(moment due_by) {
  resender_.reset();
  for (auto& [key, to] : lines_) {
    std::erase_if(to.unconfirmed, [&, &to = to](const auto& entry) {
      if (entry.second.due <= due_by)
        transmit(to, frame_of(0, entry.first, {}, *entry.second.letter));
      return entry.second.due <= due_by;
    });
    if (!to.unconfirmed.empty() && !resender_)
      resender_.emplace(loop_, tree_patience / 2,
                        [this] { resend(std::chrono::steady_clock::now()); });
  }
}

void outbox::watch() {
  if (!ticker_ && !closed_)
    ticker_.emplace(loop_, options_.frozen_after / ticks_until_frozen, [this] { tick(); });
}

/// Silence is counted in ticks, so that this process's own time under Ctrl-Z is held against
/// nobody.
void outbox::tick() {
  ticker_.reset();
  std::vector<uint64_t> frozen;
  for (auto& [key, to] : lines_) {
    if (to.open.empty())
      continue;
    watch();
    if (to.link && ++to.silent_ticks > ticks_until_frozen)
      frozen.push_back(key);
    else if (to.link && to.silent_ticks == 2)
      to.link->send(control_type::ping, {});
  }
  for (auto key : frozen)
    if (lines_.contains(key))
      drop(key, make_failure(errc::deadline,
                             "it is frozen: no ping was answered for {:g} s; check that it is not "
                             "stopped, or raise frozen_after",
                             std::chrono::duration<double>{options_.frozen_after}.count()));
}

void outbox::close(const error& reason) {
  closed_ = reason;
  ticker_.reset();
  resender_.reset();
  while (!lines_.empty())
    drop(lines_.begin()->first, reason);
  for (const auto& [session, lost] : std::exchange(lost_, {}))
    fail_calls(lost.ended, reason);
}

} // namespace shardwire::calls
