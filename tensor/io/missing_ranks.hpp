#pragma once

// Shards that give only their offsets still look whole when the last ranks' files are missing. What
// shows the loss is a language model that is smaller than its own configuration says.

#include "shardwire/tensor/io/checkpoint.hpp"

namespace shardwire {

struct missing_rank_sign {
  const checkpoint_tensor* tensor = nullptr; ///< It has at least one piece.
  std::string cause;
};

/// `config` may be null. The embedding then gives the hidden size.
std::optional<missing_rank_sign> find_sign_of_missing_ranks(
    std::span<const checkpoint_tensor> tensors, const json& config);

/// A tensor that the configuration implies and the model lacks. A whole tower, and a tensor that
/// no layer has, do not count, since those are left out on purpose.
std::optional<std::string> find_lost_tensor(const checkpoint& model);

} // namespace shardwire
