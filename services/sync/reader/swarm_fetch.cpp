#include "shardwire/services/sync/reader/swarm_fetch.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/services/sync/digests.hpp"
#include "shardwire/transport/engine/engine_core.hpp"

namespace shardwire::sync {

namespace {

static_assert(stripes_in_flight <= ring_slots, "Each worker packs into a slot of its own.");

const error silent{errc::deadline, "it has stopped answering"};

} // namespace

bool swarm_fetch::is_missing(uint32_t piece) const {
  return missing_[buffer_of(own_.wanted.contents, plan_->pieces[piece])];
}

swarm_fetch::holes swarm_fetch::holes_of(uint32_t stripe) const {
  holes all;
  for (auto piece : plan_->stripes[stripe])
    if (is_missing(piece))
      all[piece] = {plan_->pieces[piece].read.region};
  return all;
}

future<bool> swarm_fetch::meet(std::optional<relay_address> own_relay) {
  auto& plan = leases_.plan();
  join asked{0,           plan_->swarm,  leases_.version(), host_of(own_.own_relay.owner),
             plan.layout, plan_->samples};
  for (uint32_t stripe = 0; stripe < plan_->stripes.size(); ++stripe) {
    const auto& pieces = plan_->stripes[stripe];
    asked.wanted.push_back(
        std::ranges::any_of(pieces, [this](auto one) { return is_missing(one); }));
    asked.held.push_back(!asked.wanted.back() && !pieces.empty());
    if (asked.wanted.back())
      unfetched_.insert(stripe);
  }
  std::set<std::string> hosts;
  for (const auto& one : plan.shares)
    hosts.insert(host_of(one.from()->handle().owner));
  asked.source_hosts = std::ssize(hosts);
  asked.own_relay = std::move(own_relay);
  auto answer =
      ticket_.ask(std::move(asked)); // Even with nothing to read, since others may come here.
  if (unfetched_.empty())
    co_return false;
  // Short enough that the leases at the publishers outlast it.
  SHARDWIRE_AWAIT(met, with_deadline(answer, ticket_.to().about().lease_term / 2, silent));
  SHARDWIRE_CO_CHECK(unless_cancelled());
  co_return (met && !met->is_alone);
}

future<void> swarm_fetch::fetch() {
  auto follow = [this](size_t worker, size_t) { return follow_orders(worker); };
  SHARDWIRE_AWAIT(followed, in_parallel(stripes_in_flight, stripes_in_flight, follow));
  if (digests_asked_) {
    digests_asked_->cancel();
    SHARDWIRE_AWAIT(ended, uncancellable(*digests_asked_));
  }
  SHARDWIRE_CO_CHECK(followed);
  std::vector<uint32_t> left{unfetched_.begin(), unfetched_.end()};
  auto read = [&](size_t index, size_t worker) {
    return read_from_publishers(holes_of(left[index]), worker);
  };
  SHARDWIRE_CO_CHECK(in_parallel(left.size(), stripes_in_flight, read));
  co_return {};
}

void swarm_fetch::announce() {
  if (!unfetched_.empty())
    ticket_.ask(ask_stripe{0, {unfetched_.begin(), unfetched_.end()}});
}

future<void> swarm_fetch::follow_orders(uint32_t worker) {
  for (ask_stripe report;;) {
    SHARDWIRE_AWAIT(order, with_deadline(ticket_.ask(std::exchange(report, {})),
                                         ticket_.to().about().lease_term / 2, silent));
    SHARDWIRE_AWAIT(is_wanted, unless_cancelled());
    if (!order || order->is_done)
      co_return explained(is_wanted, [] {
        return error{errc::deadline, "the weights are still being relayed; allow more time"};
      });
    if (order->stripe && !unfetched_.contains(*order->stripe))
      co_return unexpected{ticket_.to().blame(unreadable_message())};
    if (order->stripe)
      SHARDWIRE_CO_CHECK(carry_out(std::move(*order), worker, report));
  }
}

future<void> swarm_fetch::carry_out(stripe_order order, uint32_t worker, ask_stripe& report) {
  if (!order.relays.empty() && !digests_asked_)
    digests_asked_ = learn_digests();
  auto left = holes_of(*order.stripe);
  std::set<uint32_t> relayed;
  auto complain = [&](const relay_address& one, std::string_view why) {
    own_.self.transfers().core().log->info(
        fmt::format("relay {} failed: {}", to_string(one.relay.owner), why));
    report.failed_relays.push_back(one.relay.id);
  };
  for (const auto& one : order.relays) {
    SHARDWIRE_AWAIT(taken, with_deadline(read_from_relay(one, worker, left, relayed),
                                         duration{order.patience}, silent));
    if (!taken) { // If that is a cancel, the next request ends this worker.
      complain(one, taken.error().cause);
      report.given_up = order.stripe;
      relay_leases_.erase(one.relay.id); // The relay may still be packing into this worker's slot.
      if (taken.error().code == errc::peer_lost || taken.error().code == errc::stale_handle)
        own_.sources.forget_relay(one.relay.id);
      co_return {};
    }
  }
  int64_t bytes = 0;
  for (auto piece : relayed) {
    auto [region, type, samples] = digest_form_of(own_.wanted.contents, plan_->pieces[piece]);
    bytes += region.elements() * size_of(type);
    for (const auto& hole : left[piece])
      bytes -= hole.elements() * size_of(type);
  }
  SHARDWIRE_CO_CHECK(read_from_publishers(std::move(left), worker));
  SHARDWIRE_CO_TRY(spoiled, find_spoiled(std::move(relayed)));
  if (!spoiled.empty()) {
    for (const auto& one : order.relays)
      complain(one, "what it sent differs from the publishers' version");
    SHARDWIRE_CO_CHECK(read_from_publishers(std::move(spoiled), worker));
  }
  relayed_bytes += bytes;
  unfetched_.erase(*order.stripe);
  report.fetched = {*order.stripe};
  co_return {};
}

std::shared_ptr<swarm_fetch::relay_lease> swarm_fetch::lease_at(std::shared_ptr<source> server,
                                                                const relay_address& from) {
  auto& known = relay_leases_[from.relay.id];
  auto shared = known.lock();
  if (!shared || shared->held.failure || &shared->held.to() != server.get() ||
      shared->from.memory_id != from.memory_id || shared->from.withholds != from.withholds)
    known = shared = std::make_shared<relay_lease>(std::move(server), from);
  else if (shared->held.granted)
    shared->held.renew_after(now());
  return shared;
}

future<void> swarm_fetch::read_from_relay(relay_address from, uint32_t worker, holes& left,
                                          std::set<uint32_t>& relayed) {
  if (std::ranges::all_of(left, [](const auto& entry) { return entry.second.empty(); }))
    co_return {};
  SHARDWIRE_CO_TRY(server, own_.sources.relay(from.relay));
  auto shared = lease_at(server, from);
  auto& held = shared->held;
  auto ask_for_version = [&] {
    if (!std::exchange(shared->is_asked, true))
      held.ask_for({0, choice::exactly, leases_.version(), no_version, plan_->swarm});
  };
  if (from.withholds)
    ask_for_version();
  while (from.withholds && !held.granted && !held.failure)
    SHARDWIRE_CO_CHECK(shared->changed.wait());
  if (held.failure)
    co_return unexpected{*held.failure};
  const auto& wanted = own_.wanted.contents;
  auto withheld = held.granted ? held.granted->left_out : buffer_mask{};
  std::vector<box_read> boxes;
  for (auto& [piece, missing] : left) {
    auto before = boxes.size();
    missing = plan_->find_in(*server->about().contents, withheld, wanted,
                             plan_->pieces[piece].read.target_entry, std::move(missing), boxes);
    if (boxes.size() > before)
      relayed.insert(piece);
  }
  auto none = std::make_shared<read_plan>(read_plan{.by_source = {{}}});
  auto part = source_plan{server, wanted, none, 0, run_.landing->slot_bytes}.of_boxes(boxes);
  // The digests vouch for the bytes, so a lease is needed only in order to ask for something.
  auto known = server->handles_of(from.memory_id);
  if (part.packs_any() || !part.unknown_buffers(buffer_mask(missing_.size(), true), *known).empty())
    ask_for_version();
  SHARDWIRE_CO_CHECK(read_all(run_, part, held, from.memory_id, target_, {worker, 1}));
  co_return {};
}

future<void> swarm_fetch::read_from_publishers(holes left, uint32_t worker) {
  std::map<size_t, std::vector<box_read>> by_share;
  for (auto& [number, missing] : left)
    for (const auto& one = plan_->pieces[number]; auto& region : missing)
      by_share[one.share].push_back(
          {one.read.source_entry, one.read.target_entry, std::move(region)});
  std::vector<future<void>> reads;
  reads.reserve(by_share.size());
  for (auto& [share, boxes] : by_share)
    reads.push_back(read_share(share, std::move(boxes), worker));
  return all_or_cancel(reads);
}

future<void> swarm_fetch::read_share(size_t share, std::vector<box_read> boxes, uint32_t worker) {
  auto part = leases_.plan().shares[share].of_boxes(boxes);
  auto& held = *leases_.lease_of(share);
  packers_[share] += part.packs_any() ? 1 : 0;
  SHARDWIRE_CO_CHECK(read_all(run_, part, held, held.granted->memory_id, target_, {worker, 1}));
  if (part.packs_any() && --packers_[share] == 0)
    give_ring_back(held);
  co_return {};
}

future<void> swarm_fetch::learn_digests() {
  std::vector<const piece*> asked;
  for (auto stripe : unfetched_)
    for (auto number : plan_->stripes[stripe])
      if (is_missing(number))
        asked.push_back(&plan_->pieces[number]);
  auto shares = leases_.plan().shares.size();
  SHARDWIRE_CO_TRY(answers,
                   ask_for_digests(leases_, requests_about(own_.wanted.contents, shares, asked)));
  std::vector<size_t> next(shares);
  for (const auto* one : asked)
    digests_[one - plan_->pieces.data()] = answers[one->share].values[next[one->share]++];
  co_return {};
}

future<swarm_fetch::holes> swarm_fetch::find_spoiled(std::set<uint32_t> pieces) {
  holes spoiled;
  if (pieces.empty())
    co_return spoiled;
  std::vector<digest_part> parts;
  parts.reserve(pieces.size());
  for (auto one : pieces)
    parts.push_back(own_part(own_.wanted.contents, target_, plan_->pieces[one]));
  SHARDWIRE_CO_TRY(sums, start_digests(own_.self.transfers(), std::move(parts)));
  SHARDWIRE_CO_CHECK(*digests_asked_);
  for (size_t i = 0; auto one : pieces)
    if (sums[i++] != digests_.at(one))
      spoiled[one] = {plan_->pieces[one].read.region};
  co_return spoiled;
}

} // namespace shardwire::sync
