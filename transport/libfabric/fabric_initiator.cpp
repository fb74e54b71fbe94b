#include "shardwire/transport/libfabric/fabric_initiator.hpp"

#include <algorithm>

#include "shardwire/base/fail.hpp"
#include "shardwire/transport/libfabric/fabric_queue.hpp"

namespace shardwire {

expected<std::shared_ptr<fabric_initiator>> fabric_initiator::open(
    event_loop& loop, worker_pool& closing, const std::shared_ptr<fabric_rail>& rail) {
  SHARDWIRE_TRY(endpoint, fabric_endpoint::open(rail));
  auto made = std::make_shared<fabric_initiator>(loop, closing);
  made->endpoint_ = endpoint;
  made->poller_ = endpoint_poller::start(loop, std::move(endpoint), &fabric_queue::note_completion,
                                         [raw = made.get()] { return raw->after_turn(); });
  return made;
}

fi_addr_t fabric_initiator::peer_at(const std::string& address) {
  if (auto known = peers_.find(address); known != peers_.end())
    return known->second;
  fi_addr_t inserted = FI_ADDR_NOTAVAIL;
  if (fi_av_insert(endpoint_->peers.get(), address.c_str(), 1, &inserted, 0, nullptr) != 1)
    return FI_ADDR_NOTAVAIL;
  return peers_[address] = inserted;
}

void fabric_initiator::poll_soon() {
  if (poller_)
    poller_->poll_soon();
}

bool fabric_initiator::after_turn() {
  auto self = shared_from_this();
  for (auto* one : std::exchange(due, {}))
    if (queues.contains(one)) // An earlier one's channel may have ended it.
      one->take_turn();
  // A new endpoint is the only way to be rid of the addresses of peers that have gone.
  if (constexpr size_t most_unused = 1024;
      posted == 0 && peers_.size() > 2 * queues.size() + most_unused)
    retire();
  if (is_retired() && std::ranges::none_of(queues, &fabric_queue::awaits_completions) &&
      !std::exchange(has_drained_, true))
    closing_ = {loop_, {}, [this] { close(); }};
  return posted > 0 || !due.empty();
}

void fabric_initiator::retire() {
  if (!is_retired())
    closing_ = {loop_, fabric_queue::patience, [this] { close(); }};
  poll_soon();
}

void fabric_initiator::close() {
  poller_.reset();
  closer_.post([self = shared_from_this(), ending = std::move(endpoint_)]() mutable {
    ending.reset();
    auto& loop = self->loop_;
    loop.post([self = std::move(self)] { self->tell_queues(); });
  });
}

void fabric_initiator::close_at_once() {
  poller_.reset();
  endpoint_.reset();
  shared_from_this()->tell_queues();
}

void fabric_initiator::tell_queues() {
  while (!queues.empty())
    queues.extract(queues.begin()).value()->note_endpoint_closed();
}

} // namespace shardwire
