#pragma once

#include "shardwire/actors/buffers/buffer_set.hpp"
#include "shardwire/services/sync/protocol.hpp"
#include "shardwire/transport/executor/executor.hpp"
#include "shardwire/transport/executor/staging_plan.hpp"

namespace shardwire::sync {

/// One place for a subscriber's weights: the live ones, or the copy that `stage` fills.
class destination {
public:
  explicit destination(std::vector<view> views);

  /// With the same strides, so that one plan serves both.
  expected<destination> make_shadow() const;

  const buffer_set& memory() const { return unexposed_; }

  /// Opens it to peers, which also keeps it registered. A failure only means that it is not
  /// relayed.
  future<void> expose(engine& transfers, const weight_catalog& named);

  /// Empty unless `expose` has succeeded.
  buffer_set_ptr exposed() const;

  /// Drops the exposure and gives `memory` a new id. Its registrations end with the last batch that
  /// was prepared for the old id. The result is that of `close_buffer_set`, and may be ignored.
  future<void> release();

  /// False if peers would reach other pages than are mapped now; then call `release`. Reads into
  /// the area reach the right pages in any case. The driver is asked about GPU memory. Ordinary
  /// host memory is found out by the first read after a remap, which also makes its handles stale.
  future<bool> has_same_pages(engine& transfers) const;

private:
  engine* exposed_by_ = nullptr;
  buffer_set unexposed_;
  std::optional<future<buffer_set_ptr>> exposed_;
};

/// A few slots for packed bytes on their way to a destination with short rows. They are one block,
/// which is made when the first is needed.
class landing_slots {
public:
  /// They lie beside weights on `weights_home`, unless the plan keeps them on the host.
  landing_slots(engine& transfers, const staging_plan& sizes, device_context weights_home);

  /// Makes and registers them ahead of their first use.
  future<void> prepare();

  /// For the programs of one operation.
  execution start_execution(moment deadline, std::shared_ptr<transfer_progress> progress) const {
    return {transfers_, pool_, home_, deadline, std::move(progress)};
  }

private:
  engine& transfers_;
  device_context home_;
  std::shared_ptr<staging_pool> pool_;
  std::optional<future<pin_list>> registered_;
};

} // namespace shardwire::sync
