#pragma once

#include "shardwire/services/sync/reader/agreement.hpp"
#include "shardwire/services/sync/reader/relay_search.hpp"
#include "shardwire/services/sync/reader/replica_check.hpp"

namespace shardwire::sync {

/// What the attempts of one pull or stage share.
struct fetch_state {
  bool is_staging = false;
  std::optional<int64_t> version;
  moment deadline;
  subscriber_state::content base; ///< What the live weights held at the start.
  buffer_mask touched;            ///< What may have been written since.
  pull_report report;
  int64_t group_version = no_version; ///< The generator's other ranks can get no lower one.
};

/// One try at getting one version, from agreeing on it to the last confirmation.
class attempt {
public:
  attempt(subscriber_state& own, fetch_state& fetch, destination& area,
          std::shared_ptr<sync_plan> plan);

  /// False until it has succeeded, or has failed and memory is quiet.
  expected<bool> advance();

  void abort(const error& reason);
  error delay() const;

  int64_t lowest_possible() const { return leases_.lowest_possible(); }

  /// These three hold after success.
  subscriber_state::content outcome() const;
  /// Whether the weights had the version already, and were proved to be intact.
  bool was_held() const { return was_held_; }
  const buffer_mask& fetched() const { return needed_; }

private:
  enum class step : uint8_t {
    agreeing,
    comparing_replicas,
    proving_kept,
    retracting,
    asking_relays,
    proving_relayed,
    reading
  };

  expected<bool> proceed();
  expected<bool> choose_what_to_read();
  expected<bool> take_from_relays();
  bool has_same_version() const;
  buffer_mask kept_buffers() const;
  void start_proof(const buffer_set& memory, proof::terms asked);
  /// Once the proof has ended, if there is one, sets the buffers that differ in `to_read`.
  expected<bool> finish_proof(buffer_mask& to_read);
  bool is_quiet();
  void begin_writing();
  void read_from_publishers();
  void start_relaying();
  void note_progress();
  bool will_serve() const;
  duration lease_term() const { return plan_->shares.front().from()->about().lease_term; }
  read_context context() const;

  subscriber_state& own_;
  fetch_state& fetch_;
  destination& area_;
  std::shared_ptr<sync_plan> plan_;
  agreement leases_;
  step step_ = step::agreeing;
  buffer_mask needed_;
  buffer_mask missing_;
  bool was_held_ = false;
  entry_digests proved_;
  std::optional<replica_check> replicas_;
  std::optional<proof> proof_;
  std::optional<relay_search> relays_;
  std::optional<reading> reading_;
  std::optional<error> failure_;
  moment progress_ = now();
  moment last_move_; ///< Of bytes, or to the next step.
  int64_t bytes_seen_ = 0;
};

} // namespace shardwire::sync
