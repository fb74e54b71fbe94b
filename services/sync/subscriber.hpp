#pragma once

/// A subscriber fills one generator rank's live weights in place. The publishers that it is given
/// are its *sources*. It works out by itself which bytes it needs from which source, and keeps that
/// plan, its memory registrations and its connections until a source changes.
///
/// ### Which version a pull gets
///
/// - `pull` with no version takes the newest version that every needed source offers. If the
///   trainer's ranks have drifted apart, it waits for the slower ones. If it loses a lease, it
///   chooses again, until its timeout.
/// - `pull` with a version waits for that version to be published. It fails with a version-gone
///   error (`errc::version_gone`, or `VersionGoneError`) if the sources have moved past it.
/// - Pulling the version that the subscriber already holds fetches only the tensors that something
///   has changed since.
///
/// A pull writes straight into the live weights. So the subscriber holds no version while a pull
/// writes, or after one has failed, and the next pull that succeeds repairs the weights.
///
/// To keep the old version through a failure, call `stage`, which fetches into a second copy of the
/// weights, and then `commit`, which applies it with a local copy. A failed `stage` leaves the
/// weights and their version as they were.
///
/// ### The hook
///
/// A subscriber's `hook` is for work that must follow each update, such as repacking weights for a
/// kernel. It runs after the last byte of a pull or a `commit` is in place, and before the version
/// counts as held. It does not run if there was nothing to fetch. If the hook fails, the pull
/// fails.
///
/// The hook runs on a thread of its own, on which the weights' GPU is current. The pull also waits
/// for the work that the hook has queued on that GPU's default stream. The pull's timeout includes
/// the hook, and `commit` gives it the `timeout` setting. Nothing can interrupt a hook that is
/// late, so the subscriber's next calls wait for it to return.
///
/// `hook_changes` lists the weights that the hook may write to, by default all of them. Each new
/// version fetches those in full, and they are not relayed. The subscriber also digests them before
/// and after the hook, so that it can verify them later. That costs two passes over them, so pass
/// an empty list for a hook that writes to no weight.

// One pull, step by step. The files are in reader/, unless a folder is given, and protocol.hpp has
// the messages.
//
// 1. `subscriber::pull` posts a task to the subscriber's actor. There, subscribing.cpp waits for
//    earlier calls and for the GPU's stream.
// 2. fetch.cpp asks `source_set` for a plan. Each `source` finds its publisher's actor and requests
//    a `description`, which has the catalog of its shards. The planner then proves coverage and
//    divides the reads.
// 3. An `attempt` makes an `agreement`, which sends `want` to each source until all have granted a
//    `lease` on one version. source/lease_server.cpp answers.
// 4. The attempt compares replicas (replica_check.cpp). It proves by digests what it means to skip,
//    while it reads the rest (proof.cpp). It may also have the sources quantise (quantising.cpp),
//    ask them for deltas (delta_fetch.cpp), and read stripes from other subscribers
//    (swarm_fetch.cpp). All of that happens under the same leases.
// 5. reading.cpp requests the handles that it lacks, and builds a `read_program` for each source.
//    The executor posts the direct reads to the engine, and has the source pack the rest.
// 6. The reader sends `confirm`. The publisher agrees only if the version's memory cannot have
//    changed since the grant.
// 7. hook_run.cpp runs the hook, and the subscriber holds the version. If a lease or a source was
//    lost on the way, fetch.cpp starts another attempt instead.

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

/// Identifies one rank of a generator whose ranks must all hold the same version.
struct subscriber_group {
  /// The generator's name. It must differ from that of every other generator with these sources.
  std::string name;
  /// This rank's number, from 0 to `size - 1`.
  int64_t rank = 0;
  /// How many ranks the generator has.
  int64_t size = 1;
};

/// A function that renames the sources' tensors. It takes all of their names, sorted, and gives one
/// result for each: the name by which the reader knows that tensor, or `std::nullopt` to leave it
/// unread. It runs on a thread of its own whenever the sources have changed, and cannot wait for a
/// future.
///
/// If it throws, the pull fails with `errc::actor`. If it gives the wrong number of results, the
/// pull fails with `errc::invalid_argument`.
using renamer = std::function<expected<std::vector<std::optional<std::string>>>(
    const std::vector<std::string>& names)>;

/// Options of `runtime_ref::make_subscriber`.
struct subscriber_options {
  /// Globs of the tensors that the sources offer and this subscriber does not read.
  std::vector<std::string> ignore;

  /// Runs with the new version's number after a pull or `commit` has written the weights. It runs
  /// on a thread of its own, and cannot wait for a future. An error that it returns fails the pull,
  /// and an exception fails it with `errc::actor`.
  std::function<expected<void>(int64_t version)> hook;
  /// Globs of the weights that `hook` may write to. It has no effect without a hook.
  std::vector<std::string> hook_changes{"*"};
  /// Whether to exchange weights with other subscribers when the sources are across a network.
  bool relay = true;
  /// Whether to receive packed bytes in host memory, for a GPU that has no room to spare.
  bool stages_on_host = false;
  /// With a group, every rank calls `pull` or `stage`, and all get the same version or all fail.
  std::optional<subscriber_group> group;
  /// Renames the sources' tensors. It applies first, so the other options use the new names.
  renamer rename;
  /// Has the sources quantise each tensor that matches a pattern, if its destination has the dtype
  /// of that format's codes. The first pattern that matches counts. The scales need destinations of
  /// their own.
  std::vector<quantize_pattern> quantize;
  /// Groups of layers that share one scale, in the formats that have a scale for a whole matrix.
  fused_layers fused = usual_fused_layers();
};

/// What one pull, stage or stream did.
struct pull_report {
  /// The bytes and requests of its transfers. Requests to pack count too.
  transfer_report moved;
  /// The part of `moved.useful_bytes` that a source had to pack.
  int64_t packed_bytes = 0;
  /// The part of `moved.useful_bytes` that came from other subscribers.
  int64_t relayed_bytes = 0;
  /// The bytes that were not fetched, because digests proved that the weights already had them.
  int64_t skipped_bytes = 0;
  /// How many plans it had to make. It is 0 if the sources are the same as in the previous pull.
  int64_t plans = 0;
  /// How many attempts it took. It is more than 1 if a lease or a source was lost on the way.
  int64_t attempts = 0;
  /// The bytes of weights that deltas brought up to date.
  int64_t patched_bytes = 0;
  /// The part of `moved.useful_bytes` that those deltas took.
  int64_t delta_bytes = 0;

  /// Internal.
  static void fields(auto& self, auto& visit) {
    visit(self.moved, self.packed_bytes, self.relayed_bytes, self.skipped_bytes, self.plans,
          self.attempts, self.patched_bytes, self.delta_bytes);
  }
};

/// Describes a tensor of which some publisher has at least a part.
struct offered_tensor {
  /// The name under which it is published.
  std::string name;
  /// The dtype in which it is offered, which is the snapshot's if that is narrowed.
  dtype type = dtype::u8;
  /// The shape of the whole tensor, and not of a shard.
  dims shape;
};

/// Fills one generator rank's weights from publishers. Make one with
/// `runtime_ref::make_subscriber`. Copies refer to the same subscriber, which closes when the last
/// copy is destroyed.
///
/// Any thread or actor may call it, also at the same time. The work runs on the subscriber's own
/// thread, so no method waits for it. `pull`, `stage`, `commit`, `verify` and `invalidate` run one
/// at a time, in the order of the calls. A `timeout` counts from the call, so it includes the wait
/// for earlier calls, and defaults to `settings::timeout`. When it runs out, the call fails with
/// `errc::deadline` and says what it was waiting for. Once the subscriber has closed, its futures
/// fail with `errc::cancelled`.
class subscriber {
public:
  /// Fills every weight from one version, and gives that version's number. With no `version`, it
  /// takes the newest that every needed source offers. It writes nothing until the work that is
  /// queued on `stream`, which may still read the weights, has finished. It discards what was
  /// staged. Do not use the weights until the future completes.
  ///
  /// It fails with:
  ///
  /// - `errc::plan` if the sources cannot fill the weights;
  /// - `errc::version_gone` if `version` has passed, or its lease was lost;
  /// - `errc::mismatch` if the trainer wrote to the version, or its replicas differ;
  /// - `errc::peer_lost` or `errc::stale_handle` if a needed source has died or closed;
  /// - `errc::invalid_argument` if `version` is negative, or a value cannot be cast or quantised.
  future<int64_t> pull(std::optional<int64_t> version = {}, std::optional<duration> timeout = {},
                       gpu_stream stream = {}) const;

  /// Works like `pull`, but fetches into a second copy of the weights, which the first call
  /// allocates. The live weights and their version stay as they are until `commit`, so the
  /// generator can go on reading them.
  future<int64_t> stage(std::optional<int64_t> version = {},
                        std::optional<duration> timeout = {}) const;

  /// Applies the staged version to the live weights, runs the hook, and gives the version's number.
  /// It first waits for the work that is queued on `stream`. Once it has begun to write, it cannot
  /// be cancelled.
  ///
  /// Fails with `errc::invalid_argument` if nothing is staged. Fails with `errc::mismatch`, and
  /// gives up the held version, if something has since written to a weight that `stage` skipped or
  /// fetched a delta for.
  future<int64_t> commit(gpu_stream stream = {}) const;

  /// Compares the weights with the held version at the sources, by full digests and after any cast,
  /// and gives the version's number. It moves no tensor data. It first waits for the work that is
  /// queued on `stream`.
  ///
  /// If they differ, it fails with `errc::mismatch`, lists the names in `error::tensors`, and gives
  /// up the version. It fails with `errc::invalid_argument` if no version is held. It fails with
  /// `errc::version_gone` if the sources have been replaced, or if they no longer offer the version
  /// and the subscriber does not have its digests from an earlier comparison.
  future<int64_t> verify(std::optional<duration> timeout = {}, gpu_stream stream = {}) const;

  /// Waits until every needed source offers the same version above `newer_than`, or any version if
  /// that is empty, and gives its number. It moves no tensor data.
  ///
  /// With no `timeout`, it waits until a source dies or has not answered for `settings::timeout`.
  /// If all sources have been replaced since the last pull, it ignores a `newer_than` up to the
  /// version of that pull, because the new trainer may have resumed from an earlier checkpoint.
  future<int64_t> available(std::optional<int64_t> newer_than = {},
                            std::optional<duration> timeout = {}) const;

  /// The version that the weights hold. It is empty before the first pull, while a pull or `commit`
  /// is writing, after one has failed, and after `invalidate`.
  std::optional<int64_t> version() const;

  /// The report of the last pull or stage that has ended, whether or not it succeeded.
  pull_report last_pull() const;

  /// Replaces the sources, also for a pull that is under way. Fails with `errc::invalid_argument`
  /// if the list is empty, or has an empty or repeated handle.
  expected<void> set_sources(std::vector<publisher_handle> sources) const;

  /// Gives up the held version, what was staged, and the weights' memory registrations. Once the
  /// future completes, the weights' memory can be freed, as an engine does when it sleeps. It must
  /// be back at the same addresses before the next pull.
  future<void> invalidate() const;

  /// Closes the subscriber, for all copies, and fails its pending calls. The future completes when
  /// the subscriber has ended.
  future<void> close() const;

  /// Internal. For `actor_of` in "shardwire/services/messages.hpp".
  service_ref& service() const;

private:
  friend class runtime_ref;
  friend class tables::migration;
  struct state;

  explicit subscriber(std::shared_ptr<state> made) : state_(std::move(made)) {}

  static expected<subscriber> make(service_host& host, std::vector<publisher_handle> sources,
                                   const weights& live, subscriber_options options);

  future<std::vector<offered_tensor>> list_offered(std::optional<duration> timeout) const;

  /// Skips the restart check, for a table reshard. Its publishers are made for one round, so one
  /// that starts after the others is slow, and has not restarted.
  void rule_out_restarts() const;

  std::shared_ptr<state> state_;
};

} // namespace shardwire
