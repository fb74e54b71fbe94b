#pragma once

#include <span>

#include "shardwire/tensor/core/weights.hpp"
#include "shardwire/tensor/layout/layout.hpp"

namespace shardwire {

/// The model's tensors that a layout joins into one.
struct tensor_group {
  std::string name;
  std::vector<std::string> tied_names;
  dtype type = dtype::u8;
  std::vector<size_t> members; ///< In the order in which they are stacked and joined.
};

/// Sorted by name. Refuses members that would overlap, or leave a hole in a stack.
expected<std::vector<tensor_group>> group_tensors(const checkpoint& model, const layout& where);

/// One dense tensor of one rank.
struct local_tensor {
  struct member {
    size_t tensor = 0; ///< In the model.
    shard part;
    geometry within; ///< In the shape of the shard.
  };

  std::string name;
  std::vector<std::string> tied_names;
  geometry memory;
  std::vector<member> members;
};

expected<std::vector<local_tensor>> local_tensors(const checkpoint& model, const layout& where,
                                                  std::span<const tensor_group> groups,
                                                  int64_t rank);

/// The model's tensors as views into a rank's own, whose first elements `memory` points at.
weights weights_of(const checkpoint& model, std::span<const local_tensor> tensors,
                   std::span<const view> memory);

} // namespace shardwire
