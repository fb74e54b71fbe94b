#pragma once

#include "shardwire/services/sync/reader/reading.hpp"
#include "shardwire/services/sync/reader/subscriber_state.hpp"

namespace shardwire::sync {

/// Fills what it can from another subscriber. Whatever goes wrong there, it only leaves more for
/// the trainers, whose leases the pull still holds.
class relay_search {
public:
  relay_search(subscriber_state& own, const sync_plan& plan, const read_context& context,
               int64_t version, buffer_mask& missing, bool will_serve);

  /// True once it has ended and memory is quiet. It clears what it has filled in `missing`.
  bool advance(moment progress);

  void abort(const error& reason);
  bool is_transferring() const { return reading_ && reading_->is_transferring(); }

private:
  void ask_for_relay(uint64_t failed);
  expected<bool> read_from(const publisher_handle& relay, moment progress);
  void start_reading();

  subscriber_state& own_;
  const sync_plan& plan_;
  read_context context_;
  int64_t version_;
  buffer_mask& missing_;
  bool will_serve_;
  duration patience_;
  int tries_ = 0;
  bool is_aborted_ = false;
  int64_t wire_bytes_before_ = 0;
  std::optional<ticket> introduction_;
  std::shared_ptr<source_plan> part_;
  std::optional<ticket> lease_;
  buffer_mask served_;
  std::optional<reading> reading_;
};

} // namespace shardwire::sync
