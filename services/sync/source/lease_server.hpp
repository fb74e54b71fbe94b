#pragma once

#include "shardwire/services/sync/publisher.hpp"
#include "shardwire/services/sync/source/digest_server.hpp"
#include "shardwire/services/sync/source/group_table.hpp"
#include "shardwire/services/sync/source/lease_table.hpp"
#include "shardwire/services/sync/source/packer.hpp"
#include "shardwire/services/sync/source/relay_tree.hpp"
#include "shardwire/services/sync/source/write_check.hpp"

namespace shardwire::sync {

class checkpoint_files;

struct offer {
  int64_t version = 0;
  buffer_set_ptr memory;
  /// For each buffer, the version in which it last changed. Empty if all did in this one.
  std::vector<int64_t> changed_in;
  buffer_mask withheld;
  std::string lineage;
  std::vector<int64_t> write_counts;             ///< For each buffer, or empty.
  std::optional<write_check> writes;             ///< For memory that the trainer could write to.
  std::shared_ptr<const checkpoint_files> files; ///< For memory that maps them.
};

/// Leases versions to readers: the serving side of a publisher, and of a subscriber that relays.
///
/// A lease is never confirmed once its memory may have changed. That alone keeps versions apart,
/// so no buffer has to be dropped between them.
class lease_server final : public line_listener {
public:
  enum class role : uint8_t { publisher, relay };

  lease_server(mailbox& box, role kind, uint64_t id, moment born, duration max_hold, staging_plan sizes,
         run_id run = {});

  /// Withdraws every offer.
  void set_catalog(const catalog& contents, bool mappable, bool is_in_files = false);

  /// Those that are waiting for this version have it leased when this returns.
  void publish(offer made);

  /// Grants no more leases, and ends the offers as their readers finish or run out of time.
  void retract();

  /// Ends offers and their leases now.
  void withdraw(int64_t version);
  void withdraw_all();

  /// The version that a relay is about to have. Readers can wait for that one alone.
  void expect(std::optional<std::pair<int64_t, std::string>> version_and_lineage);

  /// Rising, and without those that are being retracted.
  std::vector<int64_t> offered() const;
  bool is_lending() const { return !offers_.empty(); }
  int64_t least_missed() const { return leases_.least_missed(offered(), now()); }
  int64_t latest() const { return latest_; }
  publisher_status status() const;

  void advance();
  /// Whether nothing reads offered memory any more. That may outlast the leases.
  bool is_quiet() const;

  void receive(line_id line, std::string_view bytes) override;
  void lose(line_id line, const error& reason) override;

private:
  struct confirmation {
    uint64_t ticket = 0;
    std::optional<std::vector<uint32_t>> buffers; ///< Empty for all of them, which ends the lease.
  };

  struct open_offer {
    offer made;
    digest_server digests;
    moment published = now();
    std::optional<moment> retracted;
    /// Leases to confirm. A check speaks only for the bytes that were read before it began.
    std::vector<confirmation> to_check;
    std::vector<confirmation> being_checked;
    std::optional<future<void>> checking;
    std::optional<error> spoiled; ///< Why every reader is refused, once a check has failed.

    bool is_quiet() const { return digests.is_quiet() && (!checking || checking->done()); }
  };

  void on(line_id line, const describe&);
  void on(line_id line, const want& asked);
  void on(line_id line, const renew& asked);
  void on(line_id line, const release& asked);
  void on(line_id line, const confirm& asked);
  void on(line_id line, confirm_part& asked);
  void on(line_id line, const ask_handles& asked);
  void on(line_id line, pack& asked);
  void on(line_id line, const join& asked);
  void on(line_id line, ask_digests& asked);
  void on(line_id line, const group_progress& said);

  /// False if it has to wait.
  bool answer(line_id line, const want& asked);
  void answer_waiting();
  open_offer* choose(const want& asked);
  open_offer* offer_leased_by(uint64_t ticket);
  void answer_digests(open_offer& open);
  static future<void> start_check(open_offer& open);
  void confirm_checked(open_offer& open);
  void check_files(open_offer& open);
  void spoil(open_offer& open, const error& reason);
  void revoke_all(int64_t version, const error& reason);
  void close(int64_t version);
  void end(uint64_t ticket);
  void revoke(uint64_t ticket, const error& reason);
  void revoke_overdue();
  void send(line_id line, const reply& message) { box_.send(line, to_bytes(message)); }

  mailbox& box_;
  role role_;
  description about_;
  lease_table leases_;
  packer packer_;
  relay_tree relays_;
  group_table groups_;
  std::shared_ptr<const catalog> contents_;
  std::map<int64_t, std::unique_ptr<open_offer>> offers_;
  std::list<std::unique_ptr<open_offer>> closing_; ///< Until their memory is quiet.
  std::map<uint64_t, std::pair<line_id, want>> waiting_;
  std::optional<std::pair<int64_t, std::string>> upcoming_;
  int64_t latest_ = no_version;
  int64_t revoked_ = 0;
};

} // namespace shardwire::sync
