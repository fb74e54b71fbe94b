#pragma once

#include "shardwire/cli/reshard/reshard_request.hpp"

namespace shardwire {

/// A part of a model that stands for all of it, since its layers repeat.
struct representatives {
  checkpoint model;
  layout_pair layouts;
  dims counts; ///< For each tensor, how many of the whole model's it stands for.
};

/// Keeps about `fraction` of each set of tensors that are shaped, placed and joined alike, and at
/// least one.
expected<representatives> choose_representatives(const checkpoint& model,
                                                 const layout_pair& layouts, double fraction);

} // namespace shardwire
