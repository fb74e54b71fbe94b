#pragma once

#include "shardwire/services/sync/subscriber.hpp"

namespace shardwire {

/// A box of the tensor with that name.
struct tensor_part {
  std::string name;
  box region;
};

struct stream_options {
  /// By default the newest that every needed source offers.
  std::optional<int64_t> version;
  /// Globs of tensors to leave out. They do not apply to `parts`.
  std::vector<std::string> ignore;
  /// It comes first, so `ignore` and `parts` have the new names.
  renamer rename;
  /// If set, exactly these come, in this order. Otherwise every tensor comes whole.
  std::optional<std::vector<tensor_part>> parts;
  /// Where the tensors are made.
  shardwire::device device;
  /// For agreeing on the version, and then for each batch. By default `settings::timeout`.
  std::optional<duration> timeout;
  /// Each matrix that fits comes as its codes and its scales, by the names that `parts` then uses.
  std::vector<quantize_pattern> quantize;
  fused_layers fused = usual_fused_layers(); ///< As a subscriber's.
};

struct streamed_tensor {
  std::string name;
  view memory; ///< Row-major, in the sources' dtype. Nothing else refers to it.
};

/// The tensors of one version, one after another. Make one with `runtime.stream`. It fetches ahead
/// within `settings::staging_budget`, and holds its leases until it has fetched the last tensor.
/// Thread-safe. Copies share it, and it closes with the last one.
class weight_stream {
public:
  int64_t version() const { return version_; }

  /// Gives nothing once every tensor has been given. After a failure, each call gives that error.
  /// Cancelling the result closes the stream, so that no tensor is skipped.
  future<std::optional<streamed_tensor>> next() const;

  /// What it has fetched so far.
  pull_report report() const;

  /// Ends the leases, and frees what was fetched ahead.
  future<void> close() const;

private:
  friend class runtime_ref;
  struct state;

  weight_stream(std::shared_ptr<state> made, int64_t version)
      : state_(std::move(made)), version_(version) {}

  static expected<future<weight_stream>> open(service_host& host,
                                              std::vector<publisher_handle> sources,
                                              stream_options options);

  std::shared_ptr<state> state_;
  int64_t version_;
};

} // namespace shardwire
