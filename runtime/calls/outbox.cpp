#include "shardwire/runtime/calls/outbox.hpp"

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/encoding/wire.hpp"
#include "shardwire/base/fail.hpp"

namespace shardwire::calls {

namespace {

using namespace std::chrono_literals;

constexpr int64_t cost_of_a_call = 256;
constexpr auto tree_patience = 500ms;

/// So many calls with tensors may be open however large those are, so that they can overlap.
constexpr int64_t few_attachments = 4;

void transmit(peer_link& to, const call_id& id, std::span<const stop> onward,
              const std::string& call) {
  to.send(topic::calls,
          encode(call_frame{id, {onward.begin(), onward.end()}}, call, frame_kind::call),
          id.link == 0 ? id.request : 0);
}

} // namespace

expected<void> outbox::check_room(const callee& at, int64_t cost, int64_t attached) const {
  bool has_too_many_tensors = attached > 0 && at.attachments.calls >= few_attachments &&
                              at.attachments.bytes + attached > call_queue_;
  if (!has_too_many_tensors && (at.messages.calls == 0 || at.messages.bytes + cost <= call_queue_))
    return {};
  const auto& open = has_too_many_tensors ? at.attachments : at.messages;
  return fail(errc::limit,
              "{} calls to it, of {} in all, are still open; wait for them, or raise the setting "
              "call_queue",
              open.calls, format_bytes(open.bytes));
}

void outbox::send(std::span<const peer_id> callees, encoded_call call,
                  const answer_handler& answered) {
  auto handler = std::make_shared<const answer_handler>(answered);
  auto bytes = std::make_shared<const std::string>(std::move(call.bytes));
  auto cost = std::ssize(*bytes) + cost_of_a_call;
  auto count = [cost, attached = call.attached_bytes](callee& at, int64_t change) {
    at.messages = {at.messages.calls + change, at.messages.bytes + change * cost};
    if (attached > 0)
      at.attachments = {at.attachments.calls + change, at.attachments.bytes + change * attached};
  };
  // A second more for each 10 MB, so that a large call is not sent to everyone for being slow.
  auto due = now() + tree_patience + cost * 100ns;
  std::vector<stop> stops;
  for (size_t i = 0; i < callees.size(); ++i) {
    if (closed_) {
      answered(i, {closed_});
      continue;
    }
    auto link = links_->link_to(callees[i]);
    auto& known = callees_[link];
    auto to = known ? known : known = std::make_shared<callee>();
    if (auto room = check_room(*to, cost, call.attached_bytes); !room) {
      answered(i, {room.error()});
      continue;
    }
    count(*to, 1);
    auto number = ++to->last_number;
    auto take = [=, peer = callees[i]](const expected<std::string>& reply) {
      count(*to, -1);
      auto said = reply.and_then(decode_as<answer>);
      if (said) // Calls arrive in order.
        to->unconfirmed.erase(to->unconfirmed.begin(), to->unconfirmed.upper_bound(number));
      else
        said.error().peer = to_string(peer);
      (*handler)(i, said ? std::move(*said) : answer{said.error()});
    };
    auto request = link->expect_reply(topic::calls, peer_link::if_frozen::fail, take);
    if (std::ssize(callees) > fan_out_ && link->id() != 0) {
      to->unconfirmed[number] = {request, bytes, due};
      stops.push_back({callees[i], {links_->self().incarnation, link->id(), number, request}});
    } else {
      transmit(*link, {0, 0, number, request}, {}, *bytes);
    }
  }
  forward(stops, *bytes);
  if (!stops.empty() && !resender_)
    resend({});
}

void outbox::forward(std::span<const stop> stops, const std::string& call) {
  for (size_t branches = fan_out_; !stops.empty() && !closed_; --branches) {
    auto branch = stops.first((stops.size() + branches - 1) / branches);
    stops = stops.subspan(branch.size());
    auto link = links_->link_to(branch.front().peer);
    callees_.try_emplace(link); // The next call will take the same way, so the link should stay.
    if (static_cast<int64_t>(link->unsent_bytes()) <= call_queue_)
      transmit(*link, branch.front().id, branch.subspan(1), call);
  }
}

void outbox::note_received(const link_ptr& by, uint64_t count) {
  if (auto found = callees_.find(by); found != callees_.end() && found->second) {
    auto& unconfirmed = found->second->unconfirmed;
    unconfirmed.erase(unconfirmed.begin(), unconfirmed.upper_bound(count));
  }
}

void outbox::lose(const link_ptr& link) {
  if (callees_.erase(link) > 0 && resender_)
    resend(moment::max());
}

void outbox::resend(moment due_by) {
  resender_.reset();
  for (const auto& [link, to] : callees_) {
    if (!to)
      continue;
    std::erase_if(to->unconfirmed, [&, &link = link](const auto& entry) {
      const auto& [request, bytes, due] = entry.second;
      if (due <= due_by)
        transmit(*link, {0, 0, entry.first, request}, {}, *bytes);
      return due <= due_by;
    });
    if (!to->unconfirmed.empty() && !resender_)
      resender_.emplace(*links_->loop(), tree_patience / 2, [this] { resend(now()); });
  }
}

void outbox::close(const error& reason) {
  closed_ = reason;
  resender_.reset();
  for (const auto& [link, to] : std::exchange(callees_, {}))
    link->abandon_requests(topic::calls, reason);
}

} // namespace shardwire::calls
