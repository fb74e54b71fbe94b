#pragma once

/// A stream gives the tensors of one version one after another, each whole and in new memory. Use
/// it to feed an inference engine's own weight loader.
///
/// Opening a stream chooses a version as a pull does, plans every read, takes the leases and
/// compares the replicas. So missing shards, sources of two runs, a version that has passed and
/// replicas that differ all fail before the first tensor. A stream leases the version at every
/// source, or with `parts` only at those that it needs.
///
/// ### What a stream gives
///
/// - Tensors come in the order of their names, with numbers compared as numbers. So a layer's
///   tensors come together, and `layers.2` comes before `layers.10`.
/// - Each has the dtype of its source, or of the source's snapshot. A matrix that matches
///   `quantize` comes as its codes and its scales.
/// - Each of several tied names comes, in memory of its own.
/// - Tensors with no elements do not come, because sources do not list them.
/// - With `parts`, exactly the listed parts come, in the order of the list. Names may repeat, and
///   parts may overlap or be empty.
///
/// The caller may keep or change every tensor that it gets. The stream fetches ahead within the
/// `staging_budget` setting. A tensor that is larger than that is fetched alone, once the caller
/// asks for it. The `timeout` applies to the opening, and then anew to each batch of tensors. Time
/// that the caller spends between tensors does not count.
///
/// ### Leases and failures
///
/// The caller gets a batch only after its sources have confirmed that the leases still held and
/// that the trainer had not written to those tensors. So every tensor belongs to the stream's
/// version, even if the stream fails later.
///
/// Each lease lasts until the last byte from its source has arrived, or until the stream is closed
/// or dropped. A zero-copy trainer's `retract` waits for it for up to `max_hold`, and a snapshot
/// stays until its slot is needed. After that, the stream fails with a version-gone error.
///
/// A stream never continues at another version, or at a replica of a source that it has lost, and
/// it uses no relays. After a failure, or a `close` before the last tensor, every request for the
/// next tensor gives an error.

#include "shardwire/services/sync/subscriber.hpp"

namespace shardwire {

/// A rectangular part of one tensor, for `stream_options::parts`.
struct tensor_part {
  /// The tensor's name, after any `rename`.
  std::string name;
  /// The part's offset and shape within the whole tensor.
  box region;
};

/// Options of `runtime_ref::stream`.
struct stream_options {
  /// The version to wait for. The default is the newest that every needed source offers.
  std::optional<int64_t> version;
  /// Globs of the tensors to leave out. They do not apply to `parts`.
  std::vector<std::string> ignore;
  /// Renames the sources' tensors. It applies first, so the other options use the new names.
  renamer rename;
  /// If it is set, the stream gives exactly these parts, in this order. Otherwise it gives every
  /// tensor whole. A part that no source offers, or that reaches outside its tensor, is an
  /// `errc::plan`.
  std::optional<std::vector<tensor_part>> parts;
  /// The device on which the tensors are allocated. The default is host memory.
  shardwire::device device;
  /// The time allowed for opening, and then for each batch. The default is `settings::timeout`.
  std::optional<duration> timeout;
  /// Each matrix that matches a pattern comes as its codes and its scales. `parts` then refers to
  /// the names of those.
  std::vector<quantize_pattern> quantize;
  /// Groups of layers that share one scale, in the formats that have a scale for a whole matrix.
  fused_layers fused = usual_fused_layers();
};

/// One tensor, or one part, that a stream has fetched.
struct streamed_tensor {
  /// The tensor's name, after any `rename`.
  std::string name;
  /// Its elements, in row-major order. The view owns the memory, and nothing else refers to it.
  view memory;
};

/// Gives the tensors of one version, one after another. Make one with `runtime_ref::stream`. Copies
/// refer to the same stream, which closes when the last copy is destroyed.
///
/// Any thread or actor may call it, also at the same time, and each tensor goes to one caller.
/// Fetching runs on the stream's own thread, so no method waits for it.
class weight_stream {
public:
  /// The version that all of the stream's tensors belong to.
  int64_t version() const { return version_; }

  /// Gives the next tensor, or `std::nullopt` after the last. Cancelling the future, as a timeout
  /// of `future::get` does, closes the stream, so that no tensor can be skipped unnoticed.
  ///
  /// It fails as `subscriber::pull` does, with `errc::limit` if memory runs out, and with
  /// `errc::cancelled` if the stream was closed early. Every later call then gives the same error.
  future<std::optional<streamed_tensor>> next() const;

  /// What the stream has fetched so far, including tensors that have not been taken yet.
  pull_report report() const;

  /// Ends the leases, and frees the tensors that were fetched ahead. The future completes when the
  /// stream has ended.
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
