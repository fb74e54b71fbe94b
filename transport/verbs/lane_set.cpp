#include "shardwire/transport/verbs/lane_set.hpp"

#include <algorithm>

#include "shardwire/base/encoding/wire.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/transport/memory/segment_map.hpp"

namespace shardwire {
namespace {

/// Greater is likelier to work. Hosts of one cluster mostly have the same NIC on the same rail, and
/// where every link has a subnet of its own, those of a rail are mostly numbered together.
using likelihood = std::tuple<bool, bool, int, bool>;

likelihood likelihood_of(const rail& own, uint32_t index, const offered_port& other) {
  ip_address address{};
  other.gid.copy(reinterpret_cast<char*>(address.data()), address.size());
  bool is_neighbour = own.network.contains(address);
  return {is_neighbour, own.name == other.name,
          is_neighbour ? 0 : common_bits(own.network.address, address), index == other.rail};
}

} // namespace

bool lane_set::hear(const verbs_offer& offer) {
  if (spares_due_)
    return false;
  probe_ = offer.probe;
  problem_ = offer.ports.empty() ? offer.problem : "the two sides have no link layer in common";
  std::multimap<likelihood, pairing, std::greater<>> ranked;
  for (uint32_t index = 0; index < host_->rails.size(); ++index)
    for (const auto& other : offer.ports)
      if (const auto& own = *host_->rails[index];
          own.is_ethernet() == other.ethernet && other.rail < remote_rails())
        ranked.emplace(likelihood_of(own, index, other), pairing{index, other.rail});
  for (const auto& [rank, one] : ranked)
    untried_.push_back(one);
  // A pairing that cannot work takes seconds to fail, and one that works takes milliseconds.
  spares_due_ = {host_->context.loop, std::chrono::seconds{1}, [this] {
                   may_try_spares_ = true;
                   try_more();
                 }};
  try_more();
  return true;
}

bool lane_set::has_proved_chosen_rail() const {
  return std::ranges::any_of(
      all, [&](const lane& one) { return one.proved && !host_->is_spare(one.queue->local_rail); });
}

bool lane_set::is_free(pairing next) const {
  bool is_spare = host_->is_spare(next.local);
  return (!is_spare || (may_try_spares_ && !has_proved_chosen_rail())) &&
         std::ranges::none_of(all, [&](const lane& one) {
           return one.queue->local_rail == next.local ||
                  (one.queue->remote_rail == next.remote &&
                   host_->is_spare(one.queue->local_rail) == is_spare);
         });
}

void lane_set::try_more() {
  std::erase_if(untried_, [&](pairing next) {
    if (!is_free(next))
      return false;
    if (auto begun = begin(next); !begun)
      problem_ = begun.error().cause;
    return true;
  });
  if (all.empty())
    std::exchange(may_try_spares_, true) ? on_exhausted(std::string{problem_}) : try_more();
}

expected<void> lane_set::begin(pairing next) {
  host_->watch(next.local);
  auto create = [&] {
    return send_queue::create(host_->context.loop, host_->rails, next.local, next.remote);
  };
  auto queue = create();
  while (!queue && queue.error().code == errc::limit && host_->context.segments.release_idle(1))
    queue = create();
  SHARDWIRE_CHECK(queue);
  auto& one = all.emplace_back(lane{std::move(*queue)});
  one.queue->listen([this, &one] { on_completions(one); });
  control_->send(control_type::endpoint,
                 encode(pair_request{static_cast<uint8_t>(next.local), next.remote,
                                     one.queue->pair().address()}));
  return {};
}

void lane_set::hear(const pair_reply& reply) {
  auto one = std::ranges::find_if(all, [&](const lane& each) {
    return each.queue->local_rail == reply.slot &&
           each.queue->pair().address().number == reply.dialler_number;
  });
  if (one == all.end())
    return;
  if (!reply.problem.empty())
    return drop(*one, "at the peer, " + reply.problem);
  one->queue->connect(host_->connector, reply.address, [this, one](const expected<void>& outcome) {
    outcome ? send_probe(*one) : drop(*one, outcome.error().cause);
  });
}

void lane_set::send_probe(lane& one) {
  one.queue->add_word_read(probe_.base, probe_.keys[one.queue->remote_rail], {nullptr, 0, 0, 1});
  if (auto posted = one.queue->post(); !posted)
    drop(one, posted.error().cause);
}

void lane_set::note_proved(lane& one) {
  one.proved = true;
  if (has_proved_chosen_rail())
    all.remove_if([&](const lane& other) {
      return !other.proved && host_->is_spare(other.queue->local_rail);
    });
}

void lane_set::drop(lane& one, const std::string& cause) {
  auto local = one.queue->local_rail;
  all.remove_if([&](const lane& other) { return &other == &one; });
  problem_ = cause;
  // Where nothing works, the engine reports the fall-back instead.
  if (!host_->is_spare(local) && std::ranges::any_of(all, &lane::proved))
    host_->context.log.warn_once(host_->rails[local]->name,
                                 cause + "; using other rails for that peer");
  else
    host_->context.log.info(cause);
  try_more();
}

void lane_set::close() {
  all.clear();
  untried_.clear();
  spares_due_ = {};
}

} // namespace shardwire
