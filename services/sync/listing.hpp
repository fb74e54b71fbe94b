#pragma once

#include "shardwire/services/sync/subscriber.hpp"
#include "shardwire/tensor/plan/catalog.hpp"

namespace shardwire::sync {

using catalog_list = std::vector<std::shared_ptr<const catalog>>;

/// Publishers of Python's modules offer these beside the weights, for the readers that name them.
inline constexpr auto spare_glob = "*$spare*";

/// Each tensor of which some catalog has a part, once, in the order in which they first come.
std::vector<offered_tensor> tensors_in(const catalog_list& offers);

/// By name, with numbers in names compared as numbers. That keeps the tensors of a layer together
/// and the layers in their order, however they are spread over ranks or files.
void sort_by_layer(std::vector<offered_tensor>& tensors);

} // namespace shardwire::sync
