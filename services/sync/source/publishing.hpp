#pragma once

#include "shardwire/services/sync/source/lease_server.hpp"
#include "shardwire/transport/memory/huge_page_upgrade.hpp"

namespace shardwire::sync {

/// A publisher's service. It publishes and retracts in the order of the calls, and leaves the
/// readers to its `lease_server`.
///
/// It exposes its memory as a `buffer_set`, and does not keep it in a buffer actor. Granting a
/// lease and giving out handles must be one step, which two mailboxes could not guarantee.
class publishing final : public service {
public:
  struct setup {
    uint64_t id = 0;
    publish_mode mode = publish_mode::zero_copy;
    publisher_options options;
    staging_plan sizes;
    std::shared_ptr<const weight_catalog> tensors;
    moment born; ///< The caller's time. The actor's thread may start after others have published.
    run_id run;
    bool is_captured = false;        ///< Whether every version has those `tensors`.
    std::optional<offer> checkpoint; ///< The one version of a publisher that takes no steps.
  };

  struct step {
    std::shared_ptr<const weight_catalog> tensors;
    int64_t version = 0;
    std::vector<std::string> unchanged;
    future<void> ready = future<void>::of({}); ///< The work that was queued on its stream.
    std::shared_ptr<void> owner;               ///< As in `publisher::publish`.
  };

  publishing(service_actor& self, const setup& given);

  future<void> publish(step next);
  future<void> retract();
  publisher_status status() const { return leases_.status(); }

  future<void> handle(client_id, publish_version asked);
  future<void> handle(client_id, retract_version) { return retract(); }

  caf::message_handler handlers() override;
  void lose(client_id client) override { leases_.lose(client); }
  future<sync_figures> figures() override;
  future<void> stop(const error& reason) override;

private:
  /// The tensors themselves, or one snapshot.
  struct slot {
    buffer_set_ptr memory;
    /// The exposed views hold this, so a transfer that outlasts the slot keeps the last version's.
    std::shared_ptr<std::shared_ptr<void>> owner;
    int64_t content = no_version;
    write_check::sample_plan samples; ///< For the tensors themselves.
    huge_page_upgrade pages;
  };

  expected<void> check_step(int64_t version);
  future<void> prepare_slots(const step& next);
  bool slots_suit(const weight_catalog& tensors) const;
  future<void> drop_slots();

  /// Takes the snapshot, or the first sample of the tensors themselves.
  future<void> fill(slot& target, const step& next, offer& made);

  void note_changes(const step& next);
  slot& take_slot();
  void adopt_catalog(const weight_catalog& tensors);

  service_actor& self_;
  publish_mode mode_;
  publisher_options options_;
  std::shared_ptr<const weight_catalog> captured_;
  std::weak_ptr<const weight_catalog> last_tensors_; ///< Those that the slots were made for.
  lease_server leases_;
  catalog contents_;
  std::vector<slot> slots_;
  std::vector<int64_t> changed_in_;
  turn_queue steps_;
};

/// For a caller's argument.
expected<void> check_version_to_publish(int64_t version);

} // namespace shardwire::sync
