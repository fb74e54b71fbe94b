#pragma once

#include "shardwire/base/async/executor.hpp"
#include "shardwire/services/sync/source/swarm.hpp"

namespace shardwire::sync {

/// The swarms that meet at one publisher. It lives in that publisher's actor.
class tracker {
public:
  /// No request waits for longer than `longest_wait`, so that its reader knows that this runs.
  explicit tracker(duration longest_wait) : longest_wait_(longest_wait) {}

  joined add(uint64_t client, const join& asked);
  future<stripe_order> ask(uint64_t client, const ask_stripe& asked);
  void end_fetch(uint64_t client, uint64_t ticket);
  void remove(uint64_t client);

private:
  /// After the messages that are waiting, so that one pass serves many when there are many.
  void give_orders_soon();
  void give_orders();

  duration longest_wait_;
  std::map<std::string, swarm> swarms_;
  std::map<uint64_t, std::string> swarm_of_; ///< By client.
  std::shared_ptr<bool> is_pass_posted_ = std::make_shared<bool>();
  timer next_pass_;
};

} // namespace shardwire::sync
