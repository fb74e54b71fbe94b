#pragma once

#include "shardwire/services/sync/reader/operations.hpp"
#include "shardwire/services/sync/reader/reading.hpp"
#include "shardwire/services/sync/reader/replica_check.hpp"
#include "shardwire/services/sync/reader/stream_layout.hpp"
#include "shardwire/services/sync/reader/stream_queue.hpp"

namespace shardwire::sync {

/// A stream's actor. It makes one plan and takes one lease at each source, and then reads the plan
/// batch by batch into new memory. A batch goes to the consumer once its sources have vouched for
/// it.
class streaming final : public resident, private line_listener {
public:
  struct setup {
    std::vector<publisher_handle> sources;
    stream_options options;
    staging_plan sizes;
    time_limit limit; ///< For opening. Each batch then gets the same timeout.
    std::shared_ptr<stream_queue> queue;
    promise<int64_t> opened;
  };

  streaming(mailbox& box, setup given);

  line_listener& door() override { return *this; }
  void advance() override;
  void add_figures(sync_figures& sums) const override;
  void stop(const error& reason) override;
  bool is_quiet() const override { return !batch_; }

private:
  struct open_batch {
    buffer_set memory;
    std::list<source_plan> shares;
    std::optional<reading> reads;
  };

  // Nobody dials a stream.
  void receive(line_id, std::string_view) override {}
  void lose(line_id, const error&) override {}

  expected<bool> open();
  expected<bool> agree();
  void divide_plan();
  expected<void> fetch();
  expected<void> start_batch();
  void finish_batch();
  void release_finished_sources();
  void keep_leases();
  error lateness() const;

  mailbox& box_;
  setup given_;
  stream_layout layout_;
  catalog numbered_by_batch_;
  landing_slots landing_;
  source_set sources_;
  last_pull_sources combined_;
  retry_budget retries_;
  std::optional<agreement> leases_;
  std::optional<replica_check> replicas_;
  /// For each share, the reads of the batches that are still to be started.
  std::vector<std::map<uint32_t, std::vector<planned_read>>> unread_;
  uint32_t next_batch_ = 0;
  std::optional<open_batch> batch_;
  pull_report report_;
  bool is_open_ = false;
  std::optional<error> failure_;
  moment progress_ = now();
  int64_t bytes_seen_ = 0;
};

} // namespace shardwire::sync
