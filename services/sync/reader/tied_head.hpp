#pragma once

#include "shardwire/tensor/io/checkpoint.hpp"

namespace shardwire::sync {

/// A language model's output projection, where `config.json` says that it is the embedding.
struct tied_head {
  std::string name;
  const checkpoint_tensor* embedding = nullptr;
  bool is_stored = false; ///< Most checkpoints leave it out, and some have a second copy.
};

/// Nothing if the model has no such tie, or if some rows of a stored head show that it is no copy.
expected<std::optional<tied_head>> find_tied_head(const checkpoint& model);

} // namespace shardwire::sync
