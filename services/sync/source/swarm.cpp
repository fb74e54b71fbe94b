#include "shardwire/services/sync/source/swarm.hpp"

#include <algorithm>
#include <unordered_map>

namespace shardwire::sync {

namespace {

using namespace std::chrono_literals;

std::vector<uint32_t> common_samples(const std::vector<uint32_t>& left,
                                     const std::vector<uint32_t>& right) {
  std::vector<uint32_t> both;
  std::ranges::set_intersection(left, right, std::back_inserter(both));
  return both;
}

} // namespace

/// One pass over the waiting requests, with the state of all members summed up beforehand.
class swarm::round {
public:
  round(swarm& owner, moment when) : owner_(owner), when_(when) {
    auto allowance = owner.allowance(when);
    for (auto& [client, one] : owner.members_) {
      auto& peers = groups_[{one.said.version, one.said.layout}];
      bool is_active = !one.waiting.empty();
      for (const auto& [stripe, given] : one.fetching) {
        for (const auto& host : given.sending_hosts)
          uploads_[host] += when < given.abandoned ? 1 : 0;
        if (when < given.given + allowance) {
          is_active = true;
          note_fetch(one, stripe, given.uses_sources);
        }
      }
      source_slots_ = std::max<int64_t>(source_slots_, stripes_in_flight * one.said.source_hosts);
      if (!one.serves())
        continue;
      peers.relays.push_back(&one);
      peers.held |= one.held;
      hosts_[one.said.host].push_back(&one);
      if (is_active && !one.is_slow)
        peers.wanted_by_relays |= one.wanted;
    }
  }

  std::optional<stripe_order> order_for(member& reader) {
    auto open = reader.wanted;
    stripe_set on_host;
    for (const auto* mate : mates_of(reader)) { // So that a host fetches a byte once.
      open &= ~timely_[mate];
      on_host |= mate->said.layout == reader.said.layout ? mate->held : stripe_set{};
    }
    if (auto local = reader.wanted & on_host; local.any())
      return give(reader, rarest(local), {}, false);
    if (auto first = first_of_layout(reader, open))
      return first;
    return from_same_layout(reader, open);
  }

private:
  struct group {
    std::vector<member*> relays;
    stripe_set held;
    stripe_set fetching;
    stripe_set wanted_by_relays;
  };

  void note_fetch(const member& reader, uint32_t stripe, bool uses_sources) {
    from_sources_ += uses_sources ? 1 : 0;
    if (reader.serves() && !reader.is_slow) {
      timely_[&reader].set(stripe);
      groups_[{reader.said.version, reader.said.layout}].fetching.set(stripe);
    }
  }

  static bool can_use(const member& reader, const member& relay) {
    return &reader != &relay && !reader.failed_relays.contains(relay.relay_id());
  }

  bool has_room(const member& reader, const member& relay) {
    return relay.said.host == reader.said.host || uploads_[relay.said.host] < stripes_in_flight;
  }

  /// The relays on the reader's host that share bytes with it.
  std::vector<member*> mates_of(const member& reader) {
    auto mates = hosts_[reader.said.host];
    const auto& related = owner_.layouts_.at(reader.said.layout).related;
    std::erase_if(mates, [&](const member* one) {
      return !can_use(reader, *one) || one->said.version != reader.said.version ||
             (one->said.layout != reader.said.layout && !related.contains(one->said.layout));
    });
    return mates;
  }

  stripe_set held_for(const member& reader, const group& peers) const {
    if (reader.failed_relays.empty())
      return peers.held;
    stripe_set held;
    for (const auto* one : peers.relays)
      held |= can_use(reader, *one) ? one->held : stripe_set{};
    return held;
  }

  uint32_t rarest(const stripe_set& stripes) const {
    std::pair<uint32_t, uint32_t> best{UINT32_MAX, 0};
    for (uint32_t i = 0; i < most_stripes; ++i)
      if (stripes[i])
        best = std::min(best, {owner_.orders_given_[i], i});
    return best.second;
  }

  /// Of those with room that have one of the stripes: on the reader's host, then one that it is
  /// connected to, then the least busy.
  member* best_relay(const member& reader, const group& peers, const stripe_set& stripes) {
    auto cost = [&](const member* one) {
      return std::tuple{one->said.host != reader.said.host,
                        !reader.known_relays.contains(one->relay_id()), uploads_[one->said.host]};
    };
    member* best = nullptr;
    for (auto* one : peers.relays)
      if ((one->held & stripes).any() && has_room(reader, *one) && can_use(reader, *one) &&
          (best == nullptr || cost(one) < cost(best)))
        best = one;
    return best;
  }

  std::optional<stripe_order> from_same_layout(member& reader, const stripe_set& open) {
    const auto& peers = groups_[{reader.said.version, reader.said.layout}];
    auto* relay = (open & peers.held).any() ? best_relay(reader, peers, open) : nullptr;
    if (relay == nullptr)
      return std::nullopt;
    return give(reader, rarest(open & relay->held), {relay}, false);
  }

  /// A stripe that no reader of this layout has or is fetching. Other layouts serve what they
  /// share.
  std::optional<stripe_order> first_of_layout(member& reader, stripe_set open) {
    const auto& own = owner_.layouts_.at(reader.said.layout);
    const auto& peers = groups_[{reader.said.version, reader.said.layout}];
    open &= ~held_for(reader, peers) & ~peers.fetching;
    if (!reader.serves() || reader.is_slow) // It would keep the stripe from the others.
      open &= ~peers.wanted_by_relays;
    stripe_set held_by_others;
    for (const auto& name : own.related) {
      const auto& others = groups_[{reader.said.version, name}];
      auto held = held_for(reader, others);
      open &= held | ~others.fetching;
      held_by_others |= held;
    }
    bool sources_have_room = from_sources_ < source_slots_;
    if (auto unseen = open & ~held_by_others; sources_have_room && unseen.any())
      return give(reader, rarest(unseen), {}, true);
    constexpr int most_tries = 8;
    open &= held_by_others;
    for (int tries = 0; tries < most_tries && open.any(); ++tries) {
      auto stripe = rarest(open);
      open.reset(stripe);
      auto lacking = own.samples;
      auto relays = relays_of_others(reader, stripe, lacking);
      if (relays && (lacking.empty() || sources_have_room))
        return give(reader, stripe, *relays, !lacking.empty());
    }
    return std::nullopt;
  }

  /// One for each related layout that adds something. Nothing if one of those has no room now.
  std::optional<std::vector<member*>> relays_of_others(const member& reader, uint32_t stripe,
                                                       std::vector<uint32_t>& lacking) {
    std::vector<member*> relays;
    for (const auto& name : owner_.layouts_.at(reader.said.layout).related) {
      const auto& others = groups_[{reader.said.version, name}];
      auto shared = common_samples(lacking, owner_.layouts_.at(name).samples);
      if (shared.empty() || !held_for(reader, others)[stripe])
        continue;
      if (relays.emplace_back(best_relay(reader, others, stripe_set{}.set(stripe))) == nullptr)
        return std::nullopt;
      std::erase_if(lacking, [&](auto one) { return std::ranges::binary_search(shared, one); });
    }
    return relays;
  }

  stripe_order give(member& reader, uint32_t stripe, const std::vector<member*>& chosen,
                    bool uses_sources) {
    std::vector<member*> relays;
    std::set<std::string_view> layouts;
    auto candidates = mates_of(reader);
    std::ranges::stable_partition(
        candidates, [&](auto* one) { return one->said.layout == reader.said.layout; });
    candidates.insert(candidates.end(), chosen.begin(), chosen.end());
    for (auto* one : candidates)
      if (one->held[stripe] && layouts.insert(one->said.layout).second)
        relays.push_back(one);
    // A reader for which several have failed may be the slow one itself.
    auto patience = std::max<duration>(2 * owner_.allowance(when_), 500ms) *
                    (1 << std::min<size_t>(reader.failed_relays.size(), 8));
    stripe_order made{stripe, false, {}, patience.count()};
    auto& given = reader.fetching[stripe] = {when_, when_ + patience, {}, uses_sources};
    for (auto* one : relays) {
      made.relays.push_back(*one->said.own_relay);
      reader.known_relays.insert(one->relay_id());
      if (one->said.host != reader.said.host)
        ++uploads_[given.sending_hosts.emplace_back(one->said.host)];
    }
    reader.wanted.reset(stripe);
    ++owner_.orders_given_[stripe];
    note_fetch(reader, stripe, uses_sources);
    return made;
  }

  swarm& owner_;
  moment when_;
  std::map<std::pair<int64_t, std::string_view>, group> groups_; ///< By version and layout.
  std::unordered_map<std::string_view, std::vector<member*>> hosts_;
  std::unordered_map<std::string, uint32_t> uploads_;    ///< By host.
  std::unordered_map<const member*, stripe_set> timely_; ///< What each is fetching in good time.
  int64_t from_sources_ = 0;
  int64_t source_slots_ = 0;
};

void swarm::add_layout(const join& asked) {
  std::set<std::string_view> used{asked.layout};
  for (const auto& [client, one] : members_)
    used.insert(one.said.layout);
  std::erase_if(layouts_, [&](const auto& entry) { return !used.contains(entry.first); });
  auto& own = layouts_[asked.layout] = {asked.samples};
  for (auto& [name, other] : layouts_) {
    std::erase_if(other.related, [&](const auto& one) { return !used.contains(one); });
    // Less than this, such as the norms that all ranks have, is not worth a connection.
    constexpr size_t smallest_share = 64;
    auto shared = common_samples(own.samples, other.samples).size();
    if (&other != &own && shared > 0 &&
        shared * smallest_share >= std::min(own.samples.size(), other.samples.size())) {
      own.related.insert(name);
      other.related.insert(asked.layout);
    }
  }
}

joined swarm::add(uint64_t client, const join& asked, moment when) {
  if (!layouts_.contains(asked.layout))
    add_layout(asked);
  if (asked.version > newest_) {
    newest_ = asked.version;
    newest_began_ = when;
    orders_given_ = {};
  }
  auto [place, is_new] = members_.try_emplace(client);
  auto& own =
      place->second = {.said = asked, .known_relays = std::move(place->second.known_relays)};
  for (size_t i = 0; i < std::min({asked.wanted.size(), asked.held.size(), most_stripes}); ++i) {
    own.wanted[i] = asked.wanted[i];
    own.held[i] = asked.held[i];
  }
  const auto& related = layouts_.at(asked.layout).related;
  // A new member may only be the first of many.
  return {!is_new && std::ranges::none_of(members_, [&](const auto& other) {
    const auto& name = other.second.said.layout;
    return other.first != client && (name == asked.layout || related.contains(name));
  })};
}

future<stripe_order> swarm::ask(uint64_t client, const ask_stripe& asked, moment when) {
  auto& own = members_.at(client);
  if (asked.ticket != own.said.ticket)
    return future<stripe_order>::of(stripe_order{.is_done = true});
  for (auto stripe : asked.fetched) {
    own.held.set(stripe % most_stripes);
    own.wanted.reset(stripe % most_stripes);
    auto given = own.fetching.extract(stripe);
    if (!given || (given.mapped().sending_hosts.empty() && !given.mapped().uses_sources))
      continue;
    auto took = when - given.mapped().given;
    own.is_slow = typical_ && took > allowance(when);
    // One slow member must not raise it by much.
    typical_ =
        typical_ ? *typical_ + (std::min<duration>(took, 2 * *typical_) - *typical_) / 8 : took;
  }
  if (asked.given_up && own.fetching.erase(*asked.given_up) > 0)
    own.wanted.set(*asked.given_up);
  for (auto relay : asked.failed_relays)
    complain(own, relay);
  return own.waiting.emplace_back(request{when}).result.get_future();
}

void swarm::complain(member& reader, uint64_t relay) {
  constexpr size_t most_believed = 2;
  if (!reader.failed_relays.insert(relay).second || reader.failed_relays.size() > most_believed)
    return;
  for (auto& [client, one] : members_)
    if (one.said.own_relay && one.relay_id() == relay && one.said.version == reader.said.version)
      ++one.complaints;
}

void swarm::end_fetch(uint64_t client, uint64_t ticket) {
  auto& own = members_.at(client);
  if (own.said.ticket != ticket)
    return;
  if (own.wanted.any() || !own.fetching.empty())
    own.held.reset();
  own.wanted.reset();
  own.fetching.clear();
  own.waiting.clear();
}

duration swarm::allowance(moment when) const {
  return typical_ ? std::max<duration>(4 * *typical_, 250ms)
                  : std::max<duration>((when - newest_began_) / 2, 1s);
}

bool swarm::give_orders(moment when, moment stale) {
  std::multimap<moment, member*> queue;
  for (auto& [client, one] : members_)
    if (!one.waiting.empty())
      queue.emplace(one.waiting.front().made, &one);
  if (queue.empty())
    return false;
  round pass{*this, when};
  bool is_anyone_waiting = false;
  while (!queue.empty()) {
    auto& reader = *queue.extract(queue.begin()).mapped();
    auto made = reader.wanted.none() ? stripe_order{.is_done = true} : pass.order_for(reader);
    if (!made && reader.waiting.front().made >= stale) {
      is_anyone_waiting = true;
      continue;
    }
    auto result = std::move(reader.waiting.front().result);
    reader.waiting.pop_front();
    result.set(made.value_or(stripe_order{}));
    if (!reader.waiting.empty()) // Behind the others, so that each gets one before any gets two.
      queue.emplace(when, &reader);
  }
  return is_anyone_waiting;
}

} // namespace shardwire::sync
