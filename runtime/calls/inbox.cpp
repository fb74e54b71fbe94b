#include "shardwire/runtime/calls/inbox.hpp"

namespace shardwire::calls {

void inbox::accept(connection proved) {
  // The caller has given up on its old calls, and they must not overtake its new ones.
  std::erase_if(sessions_, [&](const auto& entry) {
    if (entry.second.caller == proved.peer)
      entry.second.way->link->close();
    return entry.second.caller == proved.peer;
  });
  auto link = std::make_shared<control_connection>(loop_, std::move(proved.socket));
  sessions_[proved.id] = {proved.peer, std::shared_ptr<way_back>{new way_back{link, most_unsent_}}};
  link->start([this, id = proved.id](const control_message& message) { return hear(id, message); },
              [this, id = proved.id, caller = proved.peer](const error&) {
                sessions_.erase(id);
                if (on_loss)
                  on_loss(caller);
              });
}

bool inbox::hear(uint64_t id, const control_message& message) {
  if (message.type == control_type::ping) {
    sessions_.at(id).way->confirm();
    return true;
  }
  call_frame frame;
  if (message.type != control_type::call || !decode(message.payload, frame))
    return false;
  onward_->forward(frame.onward, frame.letter);
  if (frame.session != 0 && !confirmer_) // Late, since an answer usually makes it needless.
    confirmer_.emplace(loop_, std::chrono::milliseconds{250}, [this] {
      confirmer_.reset();
      for (auto& [key, one] : sessions_)
        if (one.way->confirmed < one.way->received)
          one.way->confirm();
    });
  auto owner = frame.session != 0 ? frame.session : id;
  return take(owner, std::move(frame));
}

bool inbox::take(uint64_t id, call_frame frame) {
  auto found = sessions_.find(id);
  if (found == sessions_.end() || frame.number <= found->second.way->received)
    return true;
  auto& from = found->second;
  from.early[frame.number] = std::move(frame.letter);
  while (auto next = from.early.extract(from.way->received + 1)) {
    letter opened;
    if (!decode(next.mapped(), opened))
      return false;
    deliver_({from.caller, from.way, ++from.way->received}, std::move(opened));
  }
  return true;
}

void inbox::way_back::confirm() {
  link->send(control_type::receipt, encode(confirmed = received.load()));
}

void inbox::origin::reply(const answer& said) const {
  constexpr size_t size_of_a_refusal = 256;
  if (said.result.size() > size_of_a_refusal &&
      static_cast<int64_t>(way->link->unsent_bytes()) > way->most_unsent)
    return reply(
        {error{errc::limit,
               "the call ran, but too many answers wait for this caller to keep its result; "
               "return handles, have fewer calls open, or raise call_queue"},
         {},
         said.backlog});
  way->link->send(control_type::answer,
                  encode(way->confirmed = way->received.load(), number, said));
}

bool inbox::has_caller(uint64_t caller) const {
  return std::any_of(sessions_.begin(), sessions_.end(),
                     [&](const auto& entry) { return entry.second.caller == caller; });
}

void inbox::close() {
  confirmer_.reset();
  on_loss = {};
  for (const auto& [id, one] : std::exchange(sessions_, {}))
    one.way->link->close();
}

} // namespace shardwire::calls
