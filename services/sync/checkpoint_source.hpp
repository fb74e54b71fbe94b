#pragma once

/// `open_checkpoint` offers a model on disk as version 0, so a generator can load its first weights
/// with the same code that takes live ones. The path is a safetensors file, a Hugging Face folder,
/// or a folder of rank files from `shardwire reshard`. The source has a publisher's `handle` and
/// `close`, but nothing can be published to it.
///
/// Opening reads the files' headers and maps the files into memory. A pull reads only the pages of
/// its own shard, and those that the kernel reads ahead. After `set_sources` to a trainer or to
/// another checkpoint, the next pull fetches everything, even if the version is 0 again.
///
/// A subscriber in the same process copies straight from the mappings, which is fastest, so let
/// each rank open the checkpoint itself if it can reach the files. For other processes, the source
/// packs every piece. No file is ever registered with a NIC.
///
/// ### Ties, replicas and runs
///
/// - If `config.json` ties the word embeddings, or its model type does by default, and the files
///   lack `lm_head.weight`, that name is offered too, with the embedding's bytes.
/// - If the embeddings are tied and the files have both names, each name gives its own bytes. A
///   tied destination takes one of the two. If eight sampled rows show that they differ, that is a
///   plan error.
/// - If rank files hold replicas, opening compares three short stretches of each, and fails with
///   the names of the files that differ. One of the replicas is offered.
/// - Several sources that have opened the same files are replicas of each other.
/// - A subscriber that lists a checkpoint beside another checkpoint, or beside a trainer, gets a
///   plan error, unless they have the same `run`. By default the files' names, sizes and
///   modification times identify the run, so copies of one checkpoint need a `run` to serve as
///   replicas.
///
/// ### Files that change
///
/// - A file that is deleted, moved, or replaced by a rename is still served as it was when opened.
/// - If a file is truncated or written in place, that pull and all later ones fail with a mismatch
///   error. Open the checkpoint again.
/// - If the disk fails a read, they fail with an I/O error (`errc::io`).
///
/// The source notices a write from the file's size and times, which it checks before a pull and
/// after the pull's last byte. So `touch` counts as a write. It may miss a write that had begun
/// before the checkpoint was opened, or one through a mapping that the writer had by then.
///
/// Reading a mapping past the end of its file raises SIGBUS, so the first `open_checkpoint`
/// installs a handler for that signal. The handler takes only faults in a checkpoint's mappings,
/// and passes on all others. If the application installs its own handler later, each pull puts
/// Shardwire's in front of it again.

#include <filesystem>

#include "shardwire/services/sync/publisher.hpp"

namespace shardwire {

/// Options of `runtime_ref::open_checkpoint`.
struct checkpoint_options {
  /// A name under which `publisher_handle::named` finds this source. By default it has none.
  std::string name;
  /// The name of the run that this source belongs to. By default it is made from the files' names,
  /// sizes and modification times.
  std::string run;
};

/// Offers a checkpoint on disk as version 0. Make one with `runtime_ref::open_checkpoint`. Copies
/// refer to the same source, which closes when the last copy is destroyed. Any thread or actor may
/// call it, also at the same time, and no method blocks.
class checkpoint_source {
public:
  /// The handle to give to subscribers and streams.
  const publisher_handle& handle() const { return publisher_.handle(); }

  /// Gives the source's leases and use of memory. Fails with `errc::cancelled` once it has closed.
  future<publisher_status> status() const { return publisher_.status(); }

  /// Closes the source, for all copies. Pulls from it fail, its handle becomes stale, and it
  /// releases the files. The future completes when the source has ended.
  future<void> close() const { return publisher_.close(); }

private:
  friend class runtime_ref;

  explicit checkpoint_source(publisher made) : publisher_(std::move(made)) {}

  publisher publisher_;
};

} // namespace shardwire
