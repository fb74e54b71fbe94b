#pragma once

#include "shardwire/tensor/families/model_parts.hpp"

namespace shardwire {

/// What a block's shapes and the configuration agree on.
struct block_sizes {
  int64_t width = 0;           ///< The hidden units, or the query heads times the head size.
  int64_t query_heads = 0;     ///< 0 in an MLP.
  int64_t key_value_heads = 0; ///< 0 if no member has any.
};

/// Checks that a module is this block. `heads` is the number of query heads, or 0 for an MLP. An
/// error names the tensor that does not fit, and has no mend.
expected<block_sizes> measure_block(const checkpoint& model, const block_match& match,
                                    const model_family& family, const model_config& config,
                                    int64_t heads);

/// The placement of each of the match's tensors. Refuses a `tp` that would split a head.
expected<placements> cut_block(const checkpoint& model, const block_match& match,
                               const block_sizes& sizes, int64_t tp);

/// Cuts the dimension that `cut_block` would, with no regard for heads.
placement cut_evenly(const family_block& block, const family_block::member& member,
                     const tensor_info& tensor);

} // namespace shardwire
