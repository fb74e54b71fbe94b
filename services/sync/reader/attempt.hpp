#pragma once

#include "shardwire/base/system/timeline.hpp"
#include "shardwire/services/sync/reader/delta_fetch.hpp"
#include "shardwire/services/sync/reader/quantising.hpp"
#include "shardwire/services/sync/reader/reading.hpp"
#include "shardwire/services/sync/reader/subscriber_state.hpp"

namespace shardwire::sync {

/// What the attempts of one pull or stage share.
struct fetch_state {
  bool is_staging = false;
  std::optional<int64_t> version;
  subscriber_state::content base; ///< What the live weights held at the start.
  buffer_mask touched;            ///< What may have been written since.
  progress_meter& progress;
  execution run;
  pull_report report;                 ///< But for what `run` has moved.
  int64_t group_version = no_version; ///< The generator's other ranks can get no lower one.
  bool needs_leases = false; ///< The last attempt took none, and then found weights to repair.

  /// Starts a step, whose time goes on the timeline if there is one.
  template <class Start>
  auto traced(const char* step, const Start& start) const {
    auto begun = now();
    auto work = start();
    if (auto trace = progress.counted->trace)
      work.on_done([=](const auto& outcome) {
        trace->add("steps", step, begun, {{"outcome", outcome ? "ok" : outcome.error().cause}},
                   true);
      });
    return work;
  }
};

/// One try at getting one version, from agreeing on it to the last confirmation. It lives in the
/// subscriber's actor.
class attempt {
public:
  attempt(subscriber_state& own, fetch_state& fetch, destination& area,
          std::shared_ptr<sync_plan> plan);

  /// Gives what it has left in memory. It fetched nothing if the weights had the version already,
  /// and were proved to be intact.
  future<subscriber_state::staged_content> run();

  int64_t lowest_possible() const { return leases_.lowest_possible(); }

private:
  /// Proves what is kept, and only then reads.
  future<void> prove_and_fill();
  /// Reads what is known to have changed while it proves the rest, and then what the proof refutes.
  future<void> fill_while_proving();
  /// Sets the kept buffers that differ in `to_read`.
  future<void> prove_kept(buffer_mask& to_read);
  /// Settles which buffers are read, and releases the sources that have none of them.
  expected<void> settle_reads();
  future<void> overwrite(lease_use use);
  future<void> stop_relaying();
  future<void> read_pieces(std::vector<piece> pieces);
  /// Patching a GPU's memory goes through the host, which takes longer than a copy on the GPU. So a
  /// stage patches its own copy of such pieces, and the commit copies them.
  future<void> stage_gpu_patches();
  future<void> read_in_swarm(buffer_mask missing, lease_use use);
  future<void> read_from_publishers(buffer_mask missing, lease_use use);
  future<void> read_in_batches(size_t share, buffer_mask missing, lease_use use);
  /// What a commit copies from the staged memory.
  std::vector<conversion> copies_to_commit() const;

  bool has_same_version() const;
  buffer_mask changed_buffers() const;
  /// Offers the memory to the swarm, unless it has nothing to serve.
  std::optional<relay_address> start_relaying();
  duration lease_term() const { return plan_->shares.front().from()->about().lease_term; }

  subscriber_state& own_;
  fetch_state& fetch_;
  destination& area_;
  std::shared_ptr<sync_plan> plan_;
  agreement leases_;
  source_quantising quantising_{leases_};
  buffer_mask needed_;
  fetched_deltas deltas_;
  bool was_held_ = false;
  bool is_overwriting_ = false;
  entry_digests proved_;
};

} // namespace shardwire::sync
