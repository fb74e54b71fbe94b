#pragma once

#include <filesystem>

#include "shardwire/services/sync/publisher.hpp"

namespace shardwire {

struct checkpoint_options {
  /// For `publisher_handle::named`.
  std::string name;
  /// Sources of two runs are never combined. By default the files' names, sizes and times of
  /// writing name the run, so copies of one checkpoint that serve as replicas need this.
  std::string run;
};

/// Offers a checkpoint on disk as version 0. Make one with `runtime.open_checkpoint`.
/// Thread-safe. Copies share it, and it closes with the last one.
class checkpoint_source {
public:
  const publisher_handle& handle() const { return publisher_.handle(); }

  future<publisher_status> status() const { return publisher_.status(); }

  /// Fails every reader, makes the handle stale, and lets go of the files.
  future<void> close() const { return publisher_.close(); }

private:
  friend class runtime_ref;

  explicit checkpoint_source(publisher made) : publisher_(std::move(made)) {}

  publisher publisher_;
};

} // namespace shardwire
