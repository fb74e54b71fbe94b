#pragma once

#include <deque>

#include "shardwire/services/sync/source/lease_server.hpp"

namespace shardwire::sync {

/// A publisher's actor. It publishes and retracts in the order of the calls.
class publishing final : public resident {
public:
  struct setup {
    uint64_t id = 0;
    publish_mode mode = publish_mode::zero_copy;
    publisher_options options;
    staging_plan sizes;
    std::shared_ptr<const weight_catalog> tensors;
    moment born; ///< The caller's time. The actor's thread may start after others have published.
    run_id run;
    std::optional<offer> checkpoint; ///< The one version of a publisher that takes no steps.
  };

  struct step {
    promise<void> result;
    std::shared_ptr<const weight_catalog> tensors; ///< Empty to retract.
    int64_t version = 0;
    std::vector<std::string> unchanged;
    future<void> ready = future<void>::of({}); ///< The work that was queued on its stream.
  };

  publishing(mailbox& box, const setup& given);

  void add(step next);
  publisher_status status() const { return leases_.status(); }

  line_listener& door() override { return leases_; }
  void advance() override;
  void add_figures(sync_figures& sums) const override;
  void stop(const error& reason) override;
  bool is_quiet() const override { return steps_.empty() && leases_.is_quiet(); }

private:
  /// The tensors themselves, or one snapshot.
  struct slot {
    future<buffer_set_ptr> memory;
    int64_t content = no_version;
    write_check::sample_plan samples; ///< For the tensors themselves.
  };

  /// Each gives false while it has to wait.
  bool retract();
  expected<bool> publish(const step& next);
  expected<bool> prepare_slots(const weight_catalog& tensors);
  expected<bool> drop_remapped_slot();

  expected<std::vector<slot>> make_slots(const weight_catalog& tensors);
  bool slots_suit(const weight_catalog& tensors) const;
  void drop_slots();
  void start_filling(const step& next);
  void note_changes(const step& next);
  slot& take_slot();
  future<void> copy_into(const slot& target, const weight_catalog& tensors);
  void adopt_catalog(const weight_catalog& tensors);

  mailbox& box_;
  publish_mode mode_;
  publisher_options options_;
  lease_server leases_;
  catalog contents_;
  std::vector<slot> slots_;
  std::vector<slot> new_slots_; ///< While they are being registered.
  std::vector<int64_t> changed_in_;
  std::deque<step> steps_;
  slot* filling_ = nullptr;
  offer next_offer_;
  std::optional<future<bool>> same_pages_;
  std::optional<future<void>> filled_; ///< The snapshot, or the first sample.
  future<void> slots_closed_ = future<void>::of({});
  std::optional<error> stopped_;
};

} // namespace shardwire::sync
