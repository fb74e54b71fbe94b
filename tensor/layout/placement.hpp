#pragma once

/// Placements say how one tensor is spread over a mesh, and `shard_of` works out what a rank then
/// holds. The types here are plain values, and the functions may be called from any thread.

#include <optional>
#include <vector>

#include "shardwire/tensor/core/box.hpp"
#include "shardwire/tensor/layout/mesh_shape.hpp"

namespace shardwire {

/// What one mesh dimension does to a tensor. Replicas, shards and strided shards mean what they
/// mean in PyTorch's DTensor. The default replicates.
struct placement {
  /// The kinds of placement.
  enum class kind : uint8_t {
    /// Every rank along the mesh dimension holds the same elements.
    replicate,
    /// The ranks divide one dimension of the tensor as `torch.chunk` does. Sizes round up, so the
    /// last shards may be short or empty.
    shard,
    /// Only the ranks at one coordinate hold the tensor, as with an expert's weights.
    only,
    /// Only the first and the last coordinate hold it, as with a pipeline's tied embedding.
    ends,
  };

  /// One of several ranges that lie side by side in the sharded dimension, such as the keys in a
  /// fused QKV projection.
  struct section {
    /// Its length along that dimension, in elements.
    int64_t size = 0;
    /// How many neighbouring ranks hold each shard of this section.
    int64_t copies = 1;

    bool operator==(const section&) const = default;
  };

  /// The kind of placement.
  kind what = kind::replicate;
  /// The dimension of the tensor that is sharded. Negative numbers count from the end.
  int64_t dimension = 0;
  /// The dimension is first cut into this many groups, and each group is then sharded.
  int64_t split_factor = 1;
  /// How many neighbouring ranks hold each shard, as with key/value heads. It must divide the size
  /// of the mesh dimension.
  int64_t copies = 1;
  /// For `kind::only`, the coordinate of the ranks that hold the tensor.
  int64_t coordinate = 0;
  /// If this is not empty, each section is sharded by itself, and `split_factor` and `copies` must
  /// be 1. The sizes must add up to the dimension's, and no placement that applies earlier may
  /// shard the same dimension.
  std::vector<section> sections;
  /// Whether it applies after all other placements, wherever its dimension is in the mesh. This is
  /// how FSDP divides a fused tensor that tensor parallelism has cut.
  bool applies_last = false;

  /// DTensor's `Replicate()`.
  static placement replicate() { return {}; }
  /// DTensor's `Shard(dimension)`.
  static placement shard(int64_t dimension) { return {kind::shard, dimension}; }

  /// DTensor's `_StridedShard(dimension, split_factor=split_factor)`.
  static placement strided_shard(int64_t dimension, int64_t split_factor) {
    return {kind::shard, dimension, split_factor};
  }

  /// Puts the tensor only on the ranks at `coordinate`.
  static placement only(int64_t coordinate) { return {kind::only, 0, 1, 1, coordinate}; }

  /// Puts the tensor only on the ranks at the first and the last coordinate.
  static placement ends() { return {kind::ends}; }

  /// Internal. Whether the ranks at coordinate `at`, of `size`, hold any of the tensor.
  bool is_held_at(int64_t at, int64_t size) const {
    return what == kind::only ? at == coordinate : what != kind::ends || at == 0 || at == size - 1;
  }

  bool operator==(const placement&) const = default;
};

/// One placement per mesh dimension, applied from the first to the last.
using placements = std::vector<placement>;

/// One box of a shard.
struct shard_part {
  /// Where it lies in the whole tensor.
  box global;
  /// The index at which it starts in the rank's local tensor.
  dims local_offset;
};

/// What one rank holds of one tensor. A plain shard is one box, and a strided shard is several.
struct shard {
  /// The shape of the rank's local tensor.
  dims shape;
  /// The boxes that fill the local tensor. A shard with no elements has none.
  std::vector<shard_part> parts;
};

/// Checks that `how` can spread a tensor of `shape` over `mesh`. Fails with
/// `errc::invalid_argument` if there is not one placement for each mesh dimension, a dimension or
/// coordinate does not exist, `split_factor` is below 1, or `copies` or `sections` break their
/// rules.
expected<void> check_placements(const dims& shape, const mesh_shape& mesh, const placements& how);

/// What `rank` holds when `how` spreads a tensor of `shape` over `mesh`. Returns nothing if an
/// `only` or `ends` placement leaves that rank out. It checks nothing, so call `check_placements`
/// first.
std::optional<shard> shard_of(const dims& shape, const mesh_shape& mesh, const placements& how,
                              int64_t rank);

} // namespace shardwire
