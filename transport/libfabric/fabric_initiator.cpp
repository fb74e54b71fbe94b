#include "shardwire/transport/libfabric/fabric_initiator.hpp"

#include <algorithm>

#include "shardwire/base/fail.hpp"
#include "shardwire/transport/libfabric/fabric_queue.hpp"

namespace shardwire {

expected<std::shared_ptr<fabric_initiator>> fabric_initiator::open(
    event_loop& loop, const std::shared_ptr<fabric_rail>& rail) {
  SHARDWIRE_TRY(endpoint, fabric_endpoint::open(rail));
  auto made = std::make_shared<fabric_initiator>(loop);
  made->poller_ = endpoint_poller::start(loop, std::move(endpoint), &fabric_queue::note_completion,
                                         [raw = made.get()] { return raw->after_turn(); });
  return made;
}

bool fabric_initiator::after_turn() {
  auto self = shared_from_this();
  for (auto* one : std::exchange(due, {}))
    if (queues.contains(one)) // An earlier one's channel may have ended it.
      one->take_turn();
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
  auto self = shared_from_this();
  poller_.reset();
  while (!queues.empty())
    queues.extract(queues.begin()).value()->note_endpoint_closed();
}

} // namespace shardwire
