#pragma once

/// How publishers and subscribers are told which memory holds which part of a model.

#include <optional>
#include <string>
#include <vector>

#include "shardwire/tensor/core/view.hpp"
#include "shardwire/tensor/layout/placement.hpp"

namespace shardwire {

/// Says that some local memory holds a named tensor, or a shard of it. Write `{name, view}` for a
/// whole tensor, and use `shard_at` for a shard. It is a plain value, with the thread rules of
/// `view`.
struct weight {
  /// The name on which the trainer and the generator agree, of at most 65,536 bytes.
  std::string name;
  /// The local elements. It may be any slice or transpose of a larger tensor, such as the keys'
  /// rows in a fused QKV projection. It must have an `owner`.
  view memory;
  /// The shape of the whole tensor. Set it only together with `part`.
  dims global_shape;
  /// Which elements of the whole tensor `memory` holds, as `shard_of` returns them. Its shape must
  /// be that of `memory`. Empty for a whole tensor.
  std::optional<shard> part;
  /// Whether the values still have to be reduced across ranks, as with DTensor's `Partial`. Reading
  /// such a weight, or using it as a destination, fails with `errc::plan`.
  bool partial = false;
  /// A counter that the framework raises at each write to the memory, if it keeps one, as PyTorch
  /// does. A zero-copy publisher reads it to detect writes that were made without a `retract`.
  std::shared_ptr<const uint32_t> write_counter;

  /// A shard that is one box. The box has the shape of `memory`, and begins at the index `offset`
  /// in the tensor `name` of `global_shape`. It is checked when a publisher or subscriber takes the
  /// weight.
  static weight shard_at(std::string name, view memory, dims global_shape, dims offset);
};

/// The weights of one rank, of which there may be 4,000,000. A name may appear several times, with
/// different shards. Names that have the very same view are tied.
using weights = std::vector<weight>;

} // namespace shardwire
