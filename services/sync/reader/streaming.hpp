#pragma once

#include "shardwire/services/sync/reader/operations.hpp"
#include "shardwire/services/sync/reader/reading.hpp"
#include "shardwire/services/sync/reader/replica_check.hpp"
#include "shardwire/services/sync/reader/stream_layout.hpp"
#include "shardwire/services/sync/reader/stream_queue.hpp"

namespace shardwire::sync {

/// A stream's service. It makes one plan, takes one lease at each source, and divides the plan's
/// reads among batches, so that a batch costs no more in a larger model.
///
/// After each batch it asks the sources to confirm just those buffers, which keeps the lease and
/// frees its ring for other readers. Only then does the batch go to the consumer. A source's last
/// batch gets the full confirmation.
///
/// Each tensor has an allocation of its own, since the consumer may keep any of them. Large ones
/// are mapped with huge pages, because every byte lands in a page that has not been touched before.
class streaming final : public service {
public:
  struct setup {
    std::vector<publisher_handle> sources;
    stream_options options;
    device_context home; ///< Of the new memory.
    staging_plan sizes;
    time_limit limit; ///< For opening. Each batch then gets the same timeout.
    std::shared_ptr<stream_queue> queue;
  };

  streaming(service_actor& self, setup given);

  /// Gives the version once it is leased, and goes on fetching in the background.
  future<int64_t> open();

  /// The consumer has made room in the queue.
  void note_room() { changed_.notify(); }

  future<sync_figures> figures() override {
    return future<sync_figures>::of(sync_figures{.failed_pulls = has_failed_ ? 1 : 0});
  }
  future<void> stop(const error& reason) override;

private:
  future<void> agree();
  future<void> fetch_all();
  future<void> fetch_batch(uint32_t number, time_limit limit);
  void release_finished_sources();
  void fail_stream(const error& reason);

  service_actor& self_;
  setup given_;
  stream_layout layout_;
  catalog numbered_by_batch_;
  landing_slots landing_;
  source_set sources_;
  progress_meter progress_;
  condition changed_;
  std::optional<agreement> leases_;
  /// For each share, the reads of the batches that are still to be started.
  std::vector<std::map<uint32_t, std::vector<planned_read>>> unread_;
  pull_report report_;
  bool has_failed_ = false;
};

} // namespace shardwire::sync
