#include "shardwire/services/sync/source/tracker.hpp"

#include "shardwire/base/async/tasks.hpp"

namespace shardwire::sync {

joined tracker::add(uint64_t client, const join& asked) {
  if (auto known = swarm_of_.find(client); known != swarm_of_.end() && known->second != asked.swarm)
    remove(client);
  swarm_of_[client] = asked.swarm;
  give_orders_soon();
  return swarms_[asked.swarm].add(client, asked, now());
}

future<stripe_order> tracker::ask(uint64_t client, const ask_stripe& asked) {
  auto known = swarm_of_.find(client);
  if (known == swarm_of_.end())
    return failed_future<stripe_order>({errc::peer_lost, "the link to the tracker was lost"});
  give_orders_soon();
  return swarms_.at(known->second).ask(client, asked, now());
}

void tracker::end_fetch(uint64_t client, uint64_t ticket) {
  if (auto known = swarm_of_.find(client); known != swarm_of_.end())
    swarms_.at(known->second).end_fetch(client, ticket);
}

void tracker::remove(uint64_t client) {
  auto known = swarm_of_.extract(client);
  if (!known)
    return;
  auto joined = swarms_.find(known.mapped());
  joined->second.remove(client);
  if (joined->second.is_empty())
    swarms_.erase(joined);
  give_orders_soon();
}

void tracker::give_orders_soon() {
  if (!std::exchange(*is_pass_posted_, true))
    executor::current()->post([this, alive = std::weak_ptr{is_pass_posted_}] {
      if (auto is_posted = alive.lock()) {
        *is_posted = false;
        give_orders();
      }
    });
}

void tracker::give_orders() {
  bool is_anyone_waiting = false;
  for (auto& [name, one] : swarms_)
    is_anyone_waiting |= one.give_orders(now(), now() - longest_wait_);
  // Orders become overdue with no message.
  constexpr std::chrono::milliseconds pause{50};
  next_pass_ =
      is_anyone_waiting ? timer{*executor::current(), pause, [this] { give_orders(); }} : timer{};
}

} // namespace shardwire::sync
