#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shardwire/tensor/core/view.hpp"
#include "shardwire/tensor/layout/placement.hpp"

namespace shardwire {

/// This memory is that tensor, or that shard of it. The view may be any slice or transpose of a
/// larger one, and the name is the one that trainer and generator agree on.
struct weight {
  std::string name;
  view memory;
  dims global_shape;         ///< Only with `part`.
  std::optional<shard> part; ///< Empty for a whole tensor.
  bool partial = false;      ///< It still has to be reduced, so reading it is a plan error.
  /// A number that the framework raises at each write to the memory, if it keeps one. A publisher
  /// of the memory itself reads it to notice writes that no `retract` came before.
  std::shared_ptr<const uint32_t> write_counter;

  /// The box of the tensor that has the memory's shape and begins at the index `offset`.
  static weight shard_at(std::string name, view memory, dims global_shape, dims offset);
};

/// A name may come several times, with several shards. Names with one view are tied.
using weights = std::vector<weight>;

} // namespace shardwire
