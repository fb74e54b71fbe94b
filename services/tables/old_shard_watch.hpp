#pragma once

// A user's view of a shard stays valid after the shard has moved, but what is written through it
// then reaches no table. Nothing can make such a write fail, so it is found by a digest afterwards.

#include <mutex>

#include "shardwire/services/tables/services.hpp"
#include "shardwire/tensor/core/box.hpp"

namespace shardwire::tables {

/// One tensor of a shard, for as long as the user has views of it. Thread-safe.
class loan {
public:
  explicit loan(view memory) : memory_(std::move(memory)) {}

  /// When the last view has gone. A watched tensor is digested once more before it is let go.
  void end();

private:
  friend class old_shard_watch;

  future<digest> digest_now() const;

  std::mutex mutex_;
  std::optional<view> memory_;
  decltype(services::digest_of) in_background_;
  std::optional<digest> expected_; ///< Set while it is watched.
  std::optional<future<digest>> last_;
};

/// Thread-safe. It costs nothing for tensors that the user has dropped by the end of `drain`.
class old_shard_watch {
public:
  explicit old_shard_watch(const services& wire) : wire_(wire) {}

  /// Before a leaving shard is read.
  expected<void> add(const std::string& table, const box& region,
                     const std::shared_ptr<loan>& tensor);

  /// The shards that were added have left, or stay after all.
  void conclude(bool have_left);

  /// Reports each write to a shard that has left, once.
  expected<void> check();

private:
  struct entry {
    std::string table;
    box region;
    std::shared_ptr<loan> tensor;
  };

  const services& wire_;
  std::mutex mutex_;
  std::vector<entry> leaving_;
  std::vector<entry> left_;
};

} // namespace shardwire::tables
