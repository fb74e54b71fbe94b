#pragma once

#include <functional>

#include "shardwire/tensor/io/checkpoint.hpp"

namespace shardwire {

/// Is shown a piece that was kept, and a replica of the same box that was dropped.
using replica_handler = std::function<expected<void>(
    const std::string& tensor, const stored_piece& kept, const stored_piece& replica)>;

/// Refuses two pieces of one shape and dtype whose bytes differ. It reads a block at a time.
expected<void> check_same_bytes(const std::string& tensor, const stored_piece& kept,
                                const stored_piece& replica);

/// The same for a short run at the start, in the middle and at the end of the pieces.
expected<void> check_same_samples(const std::string& tensor, const stored_piece& kept,
                                  const stored_piece& replica);

/// Cuts pieces that fit their tensor, and may overlap, down to ones that hold each element once.
/// Refuses a tensor with a hole.
expected<void> tile_pieces(checkpoint_tensor& tensor, const replica_handler& on_replica);

} // namespace shardwire
