#pragma once

/// Weight sync copies a model's weights from a trainer to its generators, in any sharding on either
/// side. Each trainer rank has a publisher, which offers that rank's weights under a version
/// number. Each generator rank has a subscriber, which is given the publishers' handles. A pull
/// fills every weight from one version, or fails. No process coordinates them, so generators can
/// join, die and rejoin at any time.
///
/// While a subscriber reads a version, it holds a *lease* on it at each publisher that it needs.
/// The lease keeps the publisher from giving up that version. The subscriber renews it while bytes
/// move, and it ends when the pull does, or when the subscriber is lost.
///
/// ### Zero-copy and snapshots
///
/// All ranks publish the same increasing numbers, and no rank waits for another. A publisher has
/// one of two modes.
///
/// | | Zero-copy | Snapshot |
/// |---|---|---|
/// | Subscribers read | the trainer's own tensors | a copy of them |
/// | Before changing the tensors | wait for `retract` | wait for `publish` |
/// | The trainer waits for subscribers | in `retract`, for at most `max_hold` | never |
/// | Extra memory | none | `slots` copies, by default 2 |
/// | A slow pull loses its lease | `max_hold` after `retract` began | when its slot is needed |
///
/// A pull that is already waiting when a version is published gets its lease before `publish`
/// completes, so it cannot miss a version that is retracted at once.
///
/// A subscriber that is frozen or stuck stops renewing its lease. It then delays `retract` for a
/// third of `max_hold`, or for a second if that is longer, but never beyond `max_hold`. A dead
/// subscriber does not delay it at all. A lease that has not been renewed is ended only when its
/// memory is needed, so a slow subscriber of an idle trainer always finishes.
///
/// When every slot is in use, a new snapshot replaces the oldest version that nobody is reading. If
/// there is none, it replaces the oldest whose readers have all stalled, or else the newest. So
/// with two slots, the slowest subscriber finishes while the trainer runs on. With one slot, a pull
/// must finish between two calls of `publish`.
///
/// After `retract`, the trainer may also free its tensors and allocate them again, as offloading
/// does. `retract` ends the memory registrations that could otherwise keep the old pages alive.
///
/// ### Tensors that have not changed
///
/// `publish` takes a list of globs, `unchanged`, for tensors that are probably the same as in the
/// previous version, such as frozen layers. A subscriber that already holds them compares digests
/// with the trainer, and fetches only those that differ. So a wrong glob costs time, but never
/// gives wrong weights.

#include <filesystem>
#include <functional>
#include <memory>
#include <variant>

#include "shardwire/base/async/future.hpp"
#include "shardwire/services/sync/publisher_handle.hpp"
#include "shardwire/tensor/core/weights.hpp"
#include "shardwire/transport/device/gpu.hpp"

namespace shardwire {

class service_host;
class service_ref;

/// Whether subscribers read the trainer's own tensors or a copy.
enum class publish_mode : uint8_t {
  /// Subscribers read the tensors themselves, so wait for `retract` before changing them.
  zero_copy,
  /// `publish` copies the tensors, and never waits for a subscriber.
  snapshot,
};

/// The tensors that a publisher offers: either a list, which the publisher captures once, or a
/// function that gives the current list. Use a function if the tensors move in memory between
/// versions. `make_publisher` and each `publish` call it on their caller's thread. If it throws,
/// that call fails with `errc::invalid_argument`.
using weight_source = std::variant<weights, std::function<expected<weights>()>>;

/// Options of `runtime_ref::make_publisher`.
struct publisher_options {
  /// The dtype to which snapshots are narrowed, which saves memory and time. It applies only to
  /// F16, BF16, F32 and F64 tensors, and is allowed only in snapshot mode. By default each tensor
  /// keeps its dtype.
  std::optional<dtype> type;
  /// Globs of the whole tensors that other publishers offer too, with the same values.
  std::vector<std::string> replicated;
  /// How many snapshots exist at once, from 1 to 64. The first `publish` allocates them all, on the
  /// devices of the tensors.
  int slots = 2;
  /// A name under which `publisher_handle::named` finds this publisher. It also labels the
  /// publisher in metrics. By default it has none.
  std::string name;
  /// The longest time for which `retract` waits for subscribers. It must be positive. The default
  /// is `settings::max_hold`.
  std::optional<duration> max_hold;
  /// Whether to pack GPU tensors in host memory, for a GPU that has no room to spare.
  bool stages_on_host = false;
  /// Globs of the tensors that keep their own dtype although `type` is set. Tensors that are tied
  /// to them keep it too.
  std::vector<std::string> wide;
  /// Globs of the narrowed tensors that may fill a destination of another dtype, which then gets
  /// rounded values. For any other narrowed tensor, such a pull fails with `errc::plan`.
  std::vector<std::string> rounded;
  /// The name of the run that this publisher belongs to. A subscriber never combines publishers of
  /// two runs. The default is the name that `current_run` gives. The count of restarts always comes
  /// from the launcher.
  std::string run;
  /// Whether to send each subscriber only the elements that differ from what it has. That costs one
  /// more copy of the shard, on the shard's device, for each dtype or format that is read.
  bool deltas = false;
};

/// What a publisher offers, and what it uses, at one moment.
struct publisher_status {
  /// The last version that was published, even if it has been retracted. Empty before the first.
  std::optional<int64_t> latest;
  /// The versions that a subscriber can lease now, in increasing order.
  std::vector<int64_t> offered;
  /// How many leases subscribers hold now.
  int64_t leases = 0;
  /// How many requests are waiting for a version that has not been published yet.
  int64_t waiting = 0;
  /// How many leases the publisher has ended before their subscribers had finished, in total.
  int64_t revoked_leases = 0;
  /// The bytes that are allocated for packing.
  int64_t staging_bytes = 0;
  /// The bytes that the option `deltas` takes, on all devices: the copy and the kept deltas.
  int64_t delta_log_bytes = 0;
  /// How many elements it has quantised since its tensors last changed their names or shapes.
  int64_t quantised_elements = 0;
};

struct weight_catalog;

/// A list of weights that `publisher::check` has checked. Pass it only to that publisher.
using checked_weights = std::shared_ptr<const weight_catalog>;

/// Offers one trainer rank's weights, version by version. Make one with
/// `runtime_ref::make_publisher`. Copies refer to the same publisher, which closes when the last
/// copy is destroyed.
///
/// Any thread or actor may call it, also at the same time. The work runs on the publisher's own
/// thread, so no method waits for it. `publish` and `retract` take effect in the order of the
/// calls, and cannot be cancelled. Once the publisher has closed, they and `status` fail with
/// `errc::cancelled`.
class publisher {
public:
  /// The handle to give to subscribers. It is valid before the first `publish`.
  const publisher_handle& handle() const;

  /// Offers the weights as `version`, which must be at least 0 and higher than every earlier one.
  /// The future completes once subscribers can lease the version. In snapshot mode the tensors may
  /// change from then on.
  ///
  /// `unchanged` has globs of the tensors that are probably the same as in the previous version.
  /// Nothing is read or offered until the work that is queued on `stream` has finished.
  ///
  /// Fails with `errc::invalid_argument` in these cases:
  ///
  /// - `version` is negative, or not higher than the last one.
  /// - In zero-copy mode, the previous version was not retracted. That version is then withdrawn,
  ///   and the call can be repeated.
  /// - Narrowing a snapshot would make a finite value infinite.
  ///
  /// Fails with `errc::deadline` if the work on `stream` outlasts `settings::timeout`, and with
  /// `errc::limit` if memory cannot be allocated or registered.
  future<void> publish(int64_t version, std::vector<std::string> unchanged = {},
                       gpu_stream stream = {}) const;

  /// Checks a list of weights once, for a caller that will publish many versions from the same
  /// memory. Publishing the result is faster than having a `weight_source` function list the
  /// weights each time. It runs on the caller's thread, and fails for the same weights as
  /// `make_publisher`.
  expected<checked_weights> check(const weights& tensors) const;

  /// Publishes `tensors`, a result of `check`, and otherwise works like the other overload. A null
  /// `tensors` stands for the list that the publisher captured, and is an `errc::invalid_argument`
  /// if the publisher was given a function.
  ///
  /// `owner` keeps the memory alive in place of the views' own owners. The publisher releases it as
  /// soon as nothing can read this version any more, so the memory can be freed between versions.
  /// Pass an `owner` with every version, or with none.
  future<void> publish(checked_weights tensors, int64_t version,
                       std::vector<std::string> unchanged = {}, gpu_stream stream = {},
                       std::shared_ptr<void> owner = {}) const;

  /// Stops offering the current version. Once the future completes, the tensors may be changed or
  /// freed. It waits for the subscribers that are reading, but for no longer than `max_hold`. In
  /// snapshot mode it does nothing.
  future<void> retract() const;

  /// Gives the publisher's current versions, leases and use of memory.
  future<publisher_status> status() const;

  /// Closes the publisher, for all copies. Pending calls and pulls from it fail, and its handle
  /// becomes stale. The future completes when the publisher has ended.
  future<void> close() const;

  /// Internal. For `actor_of` in "shardwire/services/messages.hpp".
  service_ref& service() const;

private:
  friend class runtime_ref;
  struct state;

  explicit publisher(std::shared_ptr<state> made) : state_(std::move(made)) {}

  static expected<publisher> make(service_host& host, weight_source tensors, publish_mode mode,
                                  const publisher_options& options);
  static expected<publisher> of_checkpoint(service_host& host, const std::filesystem::path& path,
                                           const publisher_options& options);

  std::shared_ptr<state> state_;
};

} // namespace shardwire
