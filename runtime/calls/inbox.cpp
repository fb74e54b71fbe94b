#include "shardwire/runtime/calls/inbox.hpp"

#include "shardwire/base/encoding/wire.hpp"

namespace shardwire::calls {

bool inbox::receive(const link_ptr& from, std::string_view bytes) {
  call_frame frame;
  std::string call;
  if (!decode(bytes, frame, call))
    return false;
  onward_.forward(frame.onward, call);
  const auto& id = frame.id;
  auto link = id.link == 0 ? from : links_->find(id.caller);
  // A call of a link that has ended must not overtake the caller's new ones.
  if (!link || (id.link != 0 && id.link != link->id()))
    return true;
  auto& sender = callers_[link];
  sender.needs_receipt = sender.needs_receipt || id.link != 0;
  if (id.link != 0 && !confirmer_) // Late, since an answer usually makes it needless.
    confirmer_.emplace(*links_->loop(), std::chrono::milliseconds{250},
                       [this] { send_receipts(); });
  if (id.number > sender.received)
    sender.early[id.number] = {id.request, std::move(call)};
  while (auto next = sender.early.extract(sender.received + 1)) {
    auto opened = decode_as<call_request>(next.mapped().second);
    if (!opened)
      return false;
    ++sender.received;
    deliver_({link, next.mapped().first, most_unsent_}, std::move(*opened));
  }
  return true;
}

void inbox::send_receipts() {
  constexpr uint32_t lane_of_receipts = 1;
  confirmer_.reset();
  for (auto& [link, one] : callers_)
    if (std::exchange(one.needs_receipt, false))
      link->send(topic::calls, encode(one.received, frame_kind::receipt), 0, lane_of_receipts);
}

void inbox::origin::reply(const answer& said) const {
  constexpr size_t size_of_a_refusal = 256;
  if (said.result.size() > size_of_a_refusal &&
      static_cast<int64_t>(link->unsent_reply_bytes(topic::calls)) > most_unsent)
    return reply(
        {error{
             errc::limit,
             "the call ran, but its result was dropped because too many answers are waiting for "
             "this caller; return handles, have fewer calls open, or raise the setting call_queue"},
         {},
         said.backlog});
  link->reply(topic::calls, request, encode(said));
}

void inbox::lose(const link_ptr& link) {
  if (callers_.erase(link) > 0 && on_loss)
    on_loss(link->incarnation());
}

bool inbox::has_caller(uint64_t incarnation) const {
  return callers_.contains(links_->find(incarnation));
}

void inbox::close() {
  confirmer_.reset();
  on_loss = {};
  callers_.clear();
}

} // namespace shardwire::calls
