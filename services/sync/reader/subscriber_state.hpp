#pragma once

#include <atomic>

#include "shardwire/base/async/worker_pool.hpp"
#include "shardwire/services/sync/reader/destination.hpp"
#include "shardwire/services/sync/reader/proof.hpp"
#include "shardwire/services/sync/reader/restart_rule.hpp"
#include "shardwire/services/sync/reader/source_set.hpp"
#include "shardwire/services/sync/source/lease_server.hpp"
#include "shardwire/services/sync/subscriber.hpp"
#include "shardwire/transport/device/background_copy.hpp"
#include "shardwire/transport/device/background_delta.hpp"
#include "shardwire/transport/memory/huge_page_upgrade.hpp"

namespace shardwire::sync {

/// What other threads can read of a subscriber.
struct shared_status {
  std::atomic<int64_t> version = no_version;
  std::mutex mutex;
  pull_report last_pull;
};

/// The state that a subscriber's operations share. It lives in its actor.
struct subscriber_state {
  struct setup {
    weight_catalog wanted;
    subscriber_options options;
    staging_plan sizes;
    uint64_t id = 0;
    std::shared_ptr<shared_status> board;
    std::vector<device_context> homes;
    quantised_targets quantised;
  };

  /// A number alone does not identify bytes, so it comes with the plan that they arrived by.
  struct content {
    std::shared_ptr<sync_plan> plan;
    int64_t version = no_version;
    entry_digests digests; ///< What the weights should digest to, as far as that is known.
    entry_digests hook_effects;
    bool has_all_digests = false;
  };

  /// What a hook needs, which may still run after its subscriber has closed.
  struct shared_hook {
    std::function<expected<void>(int64_t version)> run;
    std::vector<view> weights;
  };

  struct staged_content : content {
    /// The rest is as in the live weights. Empty if those have that version already.
    std::optional<buffer_mask> fetched;
    /// How a commit applies them: what came whole is copied, and the rest is patched.
    std::vector<conversion> copies;
    std::vector<patch> patches;
  };

  subscriber_state(service_actor& actor, setup given);
  ~subscriber_state() { last_hook.done() ? hook_thread.join() : hook_thread.detach(); }

  void hold(content now_live);

  /// Also stops relaying.
  void hold_nothing();

  /// Ends the registrations of the live weights, and their relaying. Done once no peer holds them.
  future<void> release_weights();

  /// Notes that the application has been given this version.
  void note_taken(const content& taken);

  /// Whether `version` is a number of a trainer that `plan` has nothing in common with.
  bool is_of_former_trainer(int64_t version, const sync_plan& plan) const;

  service_actor& self;
  const weight_catalog wanted;
  const subscriber_options options;
  const publisher_handle own_relay;
  const buffer_mask hooked; ///< What the hook may change.
  const std::shared_ptr<shared_status> board;
  const std::vector<device_context> homes; ///< Of the weights that are on GPUs.
  destination live;
  std::optional<destination> shadow;
  landing_slots landing;
  source_set sources;
  lease_server relay;
  last_pull_sources last_combined;
  last_pull_sources last_taken; ///< It outlasts the version, which a failed pull gives up.
  content held;
  bool has_written = false; ///< Whether the weights may be those of some version.
  int64_t failed_pulls = 0;
  version_rate rate;
  double pull_rate = 0; ///< Bytes per second, of the last pull that moved any.
  huge_page_upgrade live_pages;
  std::optional<staged_content> staged;
  std::shared_ptr<const shared_hook> hook; ///< Null if there is none.
  worker_pool hook_thread{1};
  future<void> last_hook = future<void>::of({}); ///< It may outlast the pull that has run it.
};

} // namespace shardwire::sync
