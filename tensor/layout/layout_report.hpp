#pragma once

// What a user should know about a model and a layout, though neither is wrong.

#include "shardwire/tensor/layout/layout.hpp"

namespace shardwire {

/// The large tensors of which each rank along a mesh dimension has a whole copy, although that
/// dimension cuts other tensors. Large is 1 MiB, or a matrix with a hundredth of the model's bytes.
std::vector<size_t> large_replicated_tensors(const checkpoint& model, const layout& where);

/// What the model's `config.json` and family imply, and its files lack: the first thousand. A name
/// that ends in `*` is a module of which nothing is there.
expected<std::vector<std::string>> missing_tensors(const checkpoint& model);

} // namespace shardwire
