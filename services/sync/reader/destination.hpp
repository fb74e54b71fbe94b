#pragma once

#include "shardwire/services/sync/buffer_set.hpp"
#include "shardwire/services/host/mailbox.hpp"
#include "shardwire/services/sync/protocol.hpp"
#include "shardwire/transport/executor/staging_plan.hpp"

namespace shardwire::sync {

/// One place for a subscriber's weights: the live ones, or the copy that `stage` fills.
class destination {
public:
  explicit destination(std::vector<view> views);

  /// With the same strides, so that one plan serves both.
  expected<destination> make_shadow() const;

  const buffer_set& memory() const { return unexposed_; }

  /// Opens it to peers, which also keeps it registered. False until that has ended.
  bool expose(mailbox& box, const weight_catalog& named);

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

/// A few slots for packed bytes on their way to a destination with short rows.
class landing_slots {
public:
  using slot = std::shared_ptr<const view>;

  landing_slots(mailbox& box, const staging_plan& sizes)
      : box_(box),
        count_(sizes.landing_slots),
        bytes_(sizes.slot_bytes),
        is_on_host_(sizes.is_on_host) {}

  /// Makes and registers them ahead of their first use. False until that has ended.
  expected<bool> prepare(const buffer_set& target);

  /// Empty if all are in use; the actor then wakes when one is dropped. They are made beside
  /// `target`.
  expected<slot> take(const buffer_set& target);

private:
  expected<void> allocate(const buffer_set& target);

  mailbox& box_;
  int64_t count_;
  int64_t bytes_;
  bool is_on_host_;
  std::optional<view> block_;
  std::optional<future<pin_list>> registered_;
  bool is_awaited_ = false;
  std::vector<view> free_;
};

} // namespace shardwire::sync
