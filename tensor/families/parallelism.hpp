#pragma once

// What the dimensions of a shorthand do. Each gives one placement for every tensor of the model.

#include <span>

#include "shardwire/tensor/families/model_parts.hpp"

namespace shardwire {

using tensor_placements = std::vector<placement>;

/// Ranks that only store the model need no head counts, and keep whole what is in doubt.
expected<tensor_placements> place_for_tp(const checkpoint& model, std::span<const model_part> parts,
                                         int64_t ranks, bool is_storage);

expected<tensor_placements> place_for_ep(const checkpoint& model, std::span<const model_part> parts,
                                         int64_t ranks);

expected<tensor_placements> place_for_pp(const checkpoint& model, std::span<const model_part> parts,
                                         int64_t stages);

/// The text of a layout file that places the tensors so. Tensor `named` has a rule in any case.
std::string as_layout_file(const checkpoint& model, const mesh_shape& mesh,
                           const tensor_placements& how, size_t named);

} // namespace shardwire
