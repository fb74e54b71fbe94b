#pragma once

/// When their sources are across a network, subscribers pass weights on to each other. A subscriber
/// that does so is a *relay*. The trainer then sends about one copy of the model, however many
/// generators there are. This is on by default. Turn off the subscriber's option `relay` if the
/// trainer's network links have bandwidth to spare.
///
/// The model is cut into up to 256 *stripes*. A subscriber passes each stripe on as soon as it has
/// it, so that every host's uplink is in use. One of the publishers tells the subscribers who has
/// which stripe. It moves no tensor data for that, and if it is lost, they read from the trainer.
///
/// - Subscribers with different shardings serve each other the parts that both hold in the same
///   dtype.
/// - If several ranks on one host want the same bytes, only one fetches them across the network.
///   Ranks count as being on one host if their first addresses are the same.
/// - If a relay is slow, frozen or dead, its readers wait eight times as long as a stripe usually
///   takes, but at least half a second, and then ask elsewhere. After two such failures, nobody is
///   sent to that relay for that version.
/// - If something has written to a relay's weights, the reader notices, because it compares each
///   piece with the trainer's digest before it keeps or serves it. It reads those pieces from the
///   trainer.
/// - If nobody else wants a subscriber's bytes, then from its second pull on it reads them as if
///   there were no relays.
///
/// A subscriber keeps its leases at the trainer throughout. Before a relay's own next pull
/// overwrites its weights, it gives its readers at most a second to finish. The first read from a
/// new relay has to make a connection.

#include <set>

#include "shardwire/services/sync/reader/reading.hpp"
#include "shardwire/services/sync/reader/stripe_plan.hpp"
#include "shardwire/services/sync/reader/subscriber_state.hpp"
#include "shardwire/services/sync/reader/time_limit.hpp"

namespace shardwire::sync {

/// One attempt's part in its swarm. It lives in the subscriber's actor.
///
/// It fetches stripe by stripe as the tracker orders, and proves each that a relay has sent by the
/// publishers' digests before it says that it has it. Whatever goes wrong at a relay or at the
/// tracker only leaves more for the publishers, whose leases the attempt holds.
class swarm_fetch {
public:
  /// `missing` is what it should fill of `target`. The plan must have its stripes.
  swarm_fetch(subscriber_state& own, execution& run, const agreement& leases,
              const buffer_set& target, buffer_mask missing)
      : own_(own),
        run_(run),
        leases_(leases),
        target_(target),
        missing_(std::move(missing)),
        ticket_(leases.plan().meeting_point),
        plan_(leases.plan().stripes),
        packers_(leases.plan().shares.size()) {}

  /// Joins the swarm. False if nobody else wants the missing bytes. The caller then reads them as
  /// it likes, and calls `announce`.
  future<bool> meet(std::optional<relay_address> own_relay);

  /// Fills what is missing, once `meet` has found company. It confirms no lease.
  future<void> fetch();

  /// Tells the tracker that it has everything.
  void announce();

  int64_t relayed_bytes = 0;

private:
  /// What a stripe's pieces still lack, by their numbers.
  using holes = std::map<uint32_t, std::vector<box>>;

  /// The workers that read from one relay share a lease, and so the slots of one ring.
  struct relay_lease {
    relay_lease(std::shared_ptr<source> server, relay_address at)
        : from(std::move(at)), held(std::move(server), [this] { changed.notify(); }) {}

    relay_address from;
    condition changed;
    lease held;
    bool is_asked = false;
  };

  bool is_missing(uint32_t piece) const;
  holes holes_of(uint32_t stripe) const;
  future<void> follow_orders(uint32_t worker);
  /// Fills in the report for the tracker.
  future<void> carry_out(stripe_order order, uint32_t worker, ask_stripe& report);
  std::shared_ptr<relay_lease> lease_at(std::shared_ptr<source> server, const relay_address& from);
  future<void> read_from_relay(relay_address from, uint32_t worker, holes& left,
                               std::set<uint32_t>& relayed);
  future<void> read_from_publishers(holes left, uint32_t worker);
  future<void> read_share(size_t share, std::vector<box_read> boxes, uint32_t worker);
  future<void> learn_digests();
  future<holes> find_spoiled(std::set<uint32_t> pieces);

  subscriber_state& own_;
  execution& run_;
  const agreement& leases_;
  const buffer_set& target_;
  buffer_mask missing_;
  lease ticket_;
  std::shared_ptr<stripe_plan> plan_;
  std::set<uint32_t> unfetched_; ///< Stripes.
  dims packers_;                 ///< For each share, how many workers use its ring.
  std::map<uint64_t, std::weak_ptr<relay_lease>> relay_leases_; ///< By the relay's id.
  std::optional<future<void>> digests_asked_;
  std::unordered_map<uint32_t, digest> digests_; ///< By piece.
};

} // namespace shardwire::sync
