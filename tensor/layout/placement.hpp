#pragma once

#include <optional>
#include <vector>

#include "shardwire/tensor/core/box.hpp"
#include "shardwire/tensor/layout/mesh_shape.hpp"

namespace shardwire {

/// What one mesh dimension does to a tensor. Replicas, shards and strided shards mean what they
/// mean in PyTorch's DTensor.
struct placement {
  enum class kind : uint8_t {
    replicate,
    shard,
    only, ///< The ranks at one coordinate hold the tensor, as with an expert's weights.
    ends, ///< The first and the last coordinate hold it, as with a pipeline's tied embedding.
  };

  /// One of several ranges that lie side by side, such as the keys in a fused QKV projection.
  struct section {
    int64_t size = 0;
    int64_t copies = 1;

    bool operator==(const section&) const = default;
  };

  kind what = kind::replicate;
  int64_t dimension = 0;    ///< Negative numbers count from the last.
  int64_t split_factor = 1; ///< Cut into this many groups first, then shard each group.
  int64_t copies = 1;       ///< This many neighbouring ranks hold the same shard, as with KV heads.
  int64_t coordinate = 0;   ///< For `only`.
  /// If there are any, each is sharded by itself, and `split_factor` and `copies` are 1. No
  /// placement that applies earlier may shard the same dimension.
  std::vector<section> sections;
  /// It applies after all others, whatever its mesh dimension, as FSDP does to a fused tensor.
  bool applies_last = false;

  static placement replicate() { return {}; }
  static placement shard(int64_t dimension) { return {kind::shard, dimension}; }

  static placement strided_shard(int64_t dimension, int64_t split_factor) {
    return {kind::shard, dimension, split_factor};
  }

  static placement only(int64_t coordinate) { return {kind::only, 0, 1, 1, coordinate}; }

  static placement ends() { return {kind::ends}; }

  /// Whether the ranks at coordinate `at`, of `size`, hold any of the tensor.
  bool is_held_at(int64_t at, int64_t size) const {
    return what == kind::only ? at == coordinate : what != kind::ends || at == 0 || at == size - 1;
  }

  bool operator==(const placement&) const = default;
};

/// One placement per mesh dimension, applied from the first to the last.
using placements = std::vector<placement>;

/// A box of the global tensor, and where it starts in a rank's local tensor.
struct shard_part {
  box global;
  dims local_offset;
};

/// What one rank holds of one tensor. An empty shard has a shape and no parts.
struct shard {
  dims shape;
  std::vector<shard_part> parts;
};

expected<void> check_placements(const dims& shape, const mesh_shape& mesh, const placements& how);

/// For placements that `check_placements` accepts. Nothing if one of them leaves this rank out.
std::optional<shard> shard_of(const dims& shape, const mesh_shape& mesh, const placements& how,
                              int64_t rank);

} // namespace shardwire
