#pragma once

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

enum class publish_mode : uint8_t {
  zero_copy, ///< Readers read the tensors themselves, so `retract` before changing them.
  snapshot,  ///< `publish` copies them, and never waits for a reader.
};

/// Weights that are captured once, or a function that each `publish` calls on its caller's thread.
using weight_source = std::variant<weights, std::function<expected<weights>()>>;

struct publisher_options {
  /// Narrows snapshots. Only F16, BF16, F32 and F64 tensors change.
  std::optional<dtype> type;
  /// Globs of whole tensors that other publishers offer too, with the same values.
  std::vector<std::string> replicated;
  /// How many snapshots there can be at once.
  int slots = 2;
  /// For `publisher_handle::named`.
  std::string name;
  /// The default is `settings::max_hold`.
  std::optional<duration> max_hold;
  /// Packs in host memory, for a GPU that has no room to spare.
  bool stages_on_host = false;
  /// Globs of the tensors that `type` leaves as they are.
  std::vector<std::string> wide;
  /// Globs of the narrowed tensors that may fill a destination of another dtype, and so give it
  /// values that were rounded on the way. For any other tensor that is an `errc::plan`.
  std::vector<std::string> rounded;
  /// Shards of two runs are never combined. The default is what the launcher calls this job.
  std::string run;
  /// Sends a subscriber only the elements that differ from what it has. That costs one copy of the
  /// shard in host memory, in the dtype that is read.
  bool deltas = false;
};

struct publisher_status {
  std::optional<int64_t> latest;
  std::vector<int64_t> offered;
  int64_t leases = 0;
  int64_t waiting = 0;        ///< Requests for a version that is yet to come.
  int64_t revoked_leases = 0; ///< Total.
  int64_t staging_bytes = 0;
  int64_t delta_log_bytes = 0;    ///< The host memory that `deltas` takes.
  int64_t quantised_elements = 0; ///< Total, since its tensors last changed shape.
};

struct weight_catalog;

/// Weights that one publisher has checked and listed.
using checked_weights = std::shared_ptr<const weight_catalog>;

/// Offers one trainer rank's weights, version by version. Make one with `runtime.make_publisher`.
/// Thread-safe. Copies share it, and it closes with the last one.
class publisher {
public:
  const publisher_handle& handle() const;

  /// Numbers count from 0 or above, and strictly increase. Tensors that fit a glob of `unchanged`
  /// are expected to be as in the version before, so subscribers compare digests before they fetch
  /// them. Nothing is read or offered until the stream's work is done.
  future<void> publish(int64_t version, std::vector<std::string> unchanged = {},
                       gpu_stream stream = {}) const;

  /// For a caller who knows that many versions will lie in the same memory. Publishing the result
  /// takes less time than reading the weights again. Null stands for those that were captured.
  ///
  /// An `owner` keeps the memory alive in place of the views' own. It is let go of once nothing can
  /// read this version any more, so the memory can be freed between versions. Give one with every
  /// version, or with none.
  expected<checked_weights> check(const weights& tensors) const;
  future<void> publish(checked_weights tensors, int64_t version,
                       std::vector<std::string> unchanged = {}, gpu_stream stream = {},
                       std::shared_ptr<void> owner = {}) const;

  /// Once this is done, the tensors may change. It waits for readers, but no longer than
  /// `max_hold`. In snapshot mode it does nothing.
  future<void> retract() const;

  future<publisher_status> status() const;

  /// Fails what is pending and every reader, and makes the handle stale.
  future<void> close() const;

  /// For `actor_of` in "shardwire/services/messages.hpp".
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
