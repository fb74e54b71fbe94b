#pragma once

#include <functional>
#include <memory>

#include "shardwire/base/async/future.hpp"
#include "shardwire/services/sync/publisher_handle.hpp"
#include "shardwire/tensor/core/weights.hpp"
#include "shardwire/tensor/plan/quantised_targets.hpp"
#include "shardwire/transport/device/gpu.hpp"
#include "shardwire/transport/engine/counters.hpp"

namespace shardwire {

class service_host;
class service_ref;

namespace tables {
class migration;
} // namespace tables

/// The ranks of one generator, which must all hold the same version.
struct subscriber_group {
  std::string name; ///< The same on these ranks, and on no others that read the same sources.
  int64_t rank = 0;
  int64_t size = 1;
};

/// Takes the names of the sources' tensors, and gives for each the name by which a reader knows it,
/// or nothing to leave it unread. It runs on a thread of its own, whenever the sources have
/// changed, and cannot wait for a future.
using renamer = std::function<expected<std::vector<std::optional<std::string>>>(
    const std::vector<std::string>& names)>;

struct subscriber_options {
  /// Globs of tensors that the sources offer and this subscriber does not read.
  std::vector<std::string> ignore;
  /// Runs after each fetch, on a thread of the subscriber's, when all bytes are in place and before
  /// the version counts as held. It cannot wait for a future.
  std::function<expected<void>(int64_t version)> hook;
  /// Globs of the weights that the hook may change. A new version always fetches them, they are
  /// digested before and after the hook, and they are not relayed.
  std::vector<std::string> hook_changes{"*"};
  /// Whether to exchange versions with replicas when the sources are across a network.
  bool relay = true;
  /// Unpacks from host memory, for a GPU that has no room to spare.
  bool stages_on_host = false;
  /// With a group, every rank calls `pull`, or `stage`, and all get one version or all fail.
  std::optional<subscriber_group> group;
  /// It comes first, so `ignore` has the new names.
  renamer rename;
  /// Has the sources quantise the tensors that fit, where the destination has the dtype of the
  /// format's codes. Their scales fill destinations of their own. The first pattern that fits
  /// counts.
  std::vector<quantize_pattern> quantize;
  /// These share a scale, in the formats that have one for a whole matrix.
  fused_layers fused = usual_fused_layers();
};

/// What one pull or stage did.
struct pull_report {
  transfer_report moved;     ///< Requests to pack count too.
  int64_t packed_bytes = 0;  ///< The part of `useful_bytes` that went through a ring.
  int64_t relayed_bytes = 0; ///< The part of `useful_bytes` that other subscribers sent.
  int64_t skipped_bytes = 0; ///< Held already, and proved by digests.
  int64_t plans = 0;         ///< How many it had to make.
  int64_t attempts = 0;      ///< More than 1 if a lease or a source was lost.
  int64_t patched_bytes = 0; ///< Brought up to date by deltas.
  int64_t delta_bytes = 0;   ///< The part of `useful_bytes` that those deltas took.

  static void fields(auto& self, auto& visit) {
    visit(self.moved, self.packed_bytes, self.relayed_bytes, self.skipped_bytes, self.plans,
          self.attempts, self.patched_bytes, self.delta_bytes);
  }
};

/// A whole tensor, of which some publisher has at least a part.
struct offered_tensor {
  std::string name;
  dtype type = dtype::u8;
  dims shape;
};

/// Fills one generator rank's weights from publishers. Make one with `runtime.make_subscriber`.
/// Thread-safe. Copies share it, and it closes with the last one. `pull`, `stage`, `commit`,
/// `verify` and `invalidate` take turns, in the order of the calls. A timeout defaults to
/// `settings::timeout`.
class subscriber {
public:
  /// Fills every weight from one version, and gives its number. With none named, that is the newest
  /// that every needed source offers. A version that has passed is an `errc::version_gone`. It
  /// begins when the stream's work, which may still read the weights, is done.
  future<int64_t> pull(std::optional<int64_t> version = {}, std::optional<duration> timeout = {},
                       gpu_stream stream = {}) const;

  /// As `pull`, into a second copy. The weights and their version stay as they are until `commit`.
  future<int64_t> stage(std::optional<int64_t> version = {},
                        std::optional<duration> timeout = {}) const;
  future<int64_t> commit(gpu_stream stream = {}) const;

  /// Compares the weights with the sources' held version by full digests, and gives its number. It
  /// moves no tensor data. If they differ it fails as `errc::mismatch`, with the names in
  /// `error::tensors`, and gives up the version.
  future<int64_t> verify(std::optional<duration> timeout = {}, gpu_stream stream = {}) const;

  /// Waits until every needed source offers one version above `newer_than`. It moves no bytes.
  /// With no timeout it waits for as long as the sources answer. A number of a trainer that has
  /// been replaced since the last pull is no bound, since the new one may have resumed earlier.
  future<int64_t> available(std::optional<int64_t> newer_than = {},
                            std::optional<duration> timeout = {}) const;

  /// Nothing before the first pull, while one is writing, and after one has failed.
  std::optional<int64_t> version() const;

  /// Of the last pull or stage that has ended.
  pull_report last_pull() const;

  /// Replaces the sources, also for a pull that is under way.
  expected<void> set_sources(std::vector<publisher_handle> sources) const;

  /// Gives up the held version and the weights' registrations, so that their memory can be freed.
  future<void> invalidate() const;

  /// Fails what is pending.
  future<void> close() const;

  /// For `actor_of` in "shardwire/services/messages.hpp".
  service_ref& service() const;

private:
  friend class runtime_ref;
  friend class tables::migration;
  struct state;

  explicit subscriber(std::shared_ptr<state> made) : state_(std::move(made)) {}

  static expected<subscriber> make(service_host& host, std::vector<publisher_handle> sources,
                                   const weights& live, subscriber_options options);

  future<std::vector<offered_tensor>> list_offered(std::optional<duration> timeout) const;

  /// For sources that belong to one round of a reshard, of which a young one is only late.
  void rule_out_restarts() const;

  std::shared_ptr<state> state_;
};

} // namespace shardwire
