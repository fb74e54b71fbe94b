#pragma once

#include "shardwire/services/sync/source/group_table.hpp"
#include "shardwire/services/sync/source/lease_deltas.hpp"
#include "shardwire/services/sync/source/lease_table.hpp"
#include "shardwire/services/sync/source/packer.hpp"
#include "shardwire/services/sync/source/quantiser.hpp"
#include "shardwire/services/sync/source/tracker.hpp"
#include "shardwire/services/sync/source/write_check.hpp"
#include "shardwire/services/sync/version_rate.hpp"

namespace shardwire::sync {

class checkpoint_files;

struct offer {
  int64_t version = 0;
  buffer_set_ptr memory;
  /// For each buffer, the version in which it last changed. Empty if all did in this one.
  std::vector<int64_t> changed_in;
  buffer_mask withheld;
  std::string swarm;                             ///< Of a relay.
  std::vector<int64_t> write_counts;             ///< For each buffer, or empty.
  std::optional<write_check> writes;             ///< For memory that the trainer could write to.
  std::shared_ptr<const checkpoint_files> files; ///< For memory that maps them.
};

/// Leases versions to readers: the serving side of a publisher, and of a subscriber that relays. It
/// lives in their actor.
///
/// A reader takes a lease, reads one-sidedly, and then asks to have the lease confirmed. A lease is
/// never confirmed once its memory may have changed. That alone keeps versions apart, with no clock
/// on the reader's side: time decides only how long a trainer waits. So handles and prepared
/// batches stay valid from version to version. A buffer is dropped between versions only if a NIC
/// or a GPU's peer holds its pages, or if a reader was cut off.
class lease_server {
public:
  enum class role : uint8_t { publisher, relay };

  lease_server(service_actor& self, role kind, uint64_t id, moment born, duration max_hold,
               staging_plan sizes, run_id run = {});

  /// Call it before `set_catalog`.
  void offer_deltas() { about_.has_deltas = true; }

  /// Withdraws every offer.
  void set_catalog(const catalog& contents, bool mappable, bool is_in_files = false);

  /// Those that are waiting for this version have it leased when this returns.
  void publish(offer made);

  /// Grants no more leases, and ends the offers as their readers finish or run out of time. Done
  /// when none is left.
  future<void> retract();

  /// Ends offers and their leases now.
  void withdraw(int64_t version);
  void withdraw_all();

  /// Done when nothing reads offered memory any more. That may outlast the leases.
  future<void> quiet();

  /// Rising, and without those that are being retracted.
  std::vector<int64_t> offered() const;

  /// Whether a lease has ended under a reader that was reading, since this was last asked.
  bool take_stray_readers() { return std::exchange(has_stray_readers_, false); }

  bool is_lending() const { return !offers_.empty(); }
  int64_t least_missed() const { return leases_.least_missed(offered(), now()); }
  int64_t latest() const { return latest_; }
  publisher_status status() const;

  /// As a publisher's, with its id for a name.
  party_figures figures() const;

  expected<description> handle(client_id, describe);
  expected<int64_t> handle(client_id, ask_latest) const { return latest_; }
  future<grant> handle(client_id client, want asked);
  expected<void> handle(client_id, renew asked);
  void handle(client_id client, release asked);
  future<void> handle(client_id, confirm asked);
  future<void> handle(client_id, confirm_part asked);
  expected<handles> handle(client_id, const ask_handles& asked);
  future<packed> handle(client_id client, pack asked);
  expected<joined> handle(client_id client, const join& asked);
  future<stripe_order> handle(client_id client, const ask_stripe& asked);
  future<measured> handle(client_id, measure asked);
  future<quantised> handle(client_id, quantise asked);
  future<deltas> handle(client_id, ask_deltas asked);
  future<packed> handle(client_id client, const pack_deltas& asked);
  future<digests> handle(client_id, ask_digests asked);
  void handle(client_id client, const group_progress& said);
  void lose(client_id client);

private:
  struct open_offer {
    offer made;
    std::shared_ptr<served_tensors> plain;
    quantiser quantised;
    moment published = now();
    std::optional<moment> retracted;
    std::optional<error> spoiled; ///< Why every reader is refused, once a check has failed.
    turn_queue checking;
    uint64_t checks_begun = 0;
    uint64_t last_passed = 0; ///< Which check of all buffers has passed last.
  };

  using offer_ptr = std::shared_ptr<open_offer>;

  struct lease_state {
    task_group work;
    std::shared_ptr<served_tensors> tensors;
    lease_deltas deltas;
  };

  struct waiter {
    client_id client = 0;
    want asked;
    promise<grant> result;
  };

  /// Runs `start(offer, state)` for a lease. Its failure revokes the lease, and the lease's end
  /// cancels it.
  template <class T, class Start>
  future<T> under_lease(uint64_t ticket, Start start);

  /// Nothing if it has to wait.
  std::optional<expected<grant>> answer(client_id client, const want& asked);
  void answer_waiting();
  open_offer* choose(const want& asked);
  offer_ptr offer_leased_by(uint64_t ticket) const;

  /// With no buffers, it checks all.
  future<void> check_unchanged(open_offer& open, std::optional<std::vector<uint32_t>> buffers);
  void check_files(open_offer& open);
  void spoil(open_offer& open, const error& reason);
  void revoke_all(int64_t version, const error& reason);
  void end(uint64_t ticket);
  void revoke(uint64_t ticket, const error& reason);

  /// Revokes the leases that have been in the way for too long, and sets the timer for the next.
  void review();

  service_actor& self_;
  role role_;
  description about_;
  lease_table leases_;
  packer packer_;
  tracker tracker_;
  group_table groups_;
  std::shared_ptr<const catalog> contents_;
  std::map<int64_t, offer_ptr> offers_;
  std::shared_ptr<quantiser_cache> quantiser_cache_;
  std::shared_ptr<delta_log> delta_log_;
  std::map<uint64_t, std::shared_ptr<lease_state>> states_; ///< By ticket.
  int64_t memory_users_ = 0;
  std::map<uint64_t, waiter> waiting_;
  condition changed_;
  timer next_review_;
  int64_t latest_ = no_version;
  int64_t revoked_ = 0;
  bool has_stray_readers_ = false;
  version_rate rate_;
  std::map<client_id, int64_t> last_read_; ///< The version that each reader has last been granted.
};

} // namespace shardwire::sync
