#pragma once

#include <array>
#include <bitset>
#include <deque>
#include <map>
#include <set>

#include "shardwire/base/async/clock.hpp"
#include "shardwire/base/async/future.hpp"
#include "shardwire/services/sync/stripe_protocol.hpp"

namespace shardwire::sync {

/// Decides who fetches which stripe from whom, among the readers of the same publishers. It is only
/// told what has happened and when, so it needs no thread.
///
/// The publishers send a stripe only if no reader has it or is fetching it. Every host sends a few
/// stripes at a time, the rarest first, so all uplinks work and none has a queue. Nobody waits for
/// long on one member: an order that is overdue is given again, and a relay that fails is passed
/// over. Readers prove what relays send, so a mistake here costs only time.
class swarm {
public:
  joined add(uint64_t client, const join& asked, moment when);
  /// The client must have been added.
  future<stripe_order> ask(uint64_t client, const ask_stripe& asked, moment when);
  /// The fetch with that ticket has ended. What it completed can still be read.
  void end_fetch(uint64_t client, uint64_t ticket);
  void remove(uint64_t client) { members_.erase(client); }

  bool is_empty() const { return members_.empty(); }

  /// Answers the requests that it can, and those from before `stale` with no stripe. Gives whether
  /// any still waits.
  bool give_orders(moment when, moment stale);

private:
  using stripe_set = std::bitset<most_stripes>;

  struct layout {
    std::vector<uint32_t> samples;
    std::set<std::string> related; ///< The other layouts that share enough with it to serve it.
  };

  struct order {
    moment given;
    moment abandoned; ///< By then a reader that runs has given up on its relays.
    std::vector<std::string> sending_hosts;
    bool uses_sources = false;
  };

  struct request {
    moment made;
    promise<stripe_order> result;
  };

  struct member {
    join said;
    stripe_set wanted; ///< And not being fetched.
    stripe_set held;
    std::map<uint32_t, order> fetching;
    std::deque<request> waiting;
    std::set<uint64_t> known_relays;  ///< It has connections to them.
    std::set<uint64_t> failed_relays; ///< These three are about this version.
    int complaints = 0;               ///< Of readers for whom it failed.
    bool is_slow = false;

    bool serves() const { return said.own_relay && complaints < 2; }
    uint64_t relay_id() const { return said.own_relay->relay.id; }
  };

  class round;

  void add_layout(const join& asked);
  void complain(member& reader, uint64_t relay);
  /// How long a stripe may take before others stop waiting for it.
  duration allowance(moment when) const;

  std::map<uint64_t, member> members_;
  std::map<std::string, layout> layouts_;
  std::array<uint32_t, most_stripes> orders_given_{}; ///< For the newest version.
  int64_t newest_ = -1;
  moment newest_began_;
  std::optional<duration> typical_; ///< What a stripe takes across the network.
};

} // namespace shardwire::sync
