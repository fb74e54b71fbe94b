#pragma once

// The metadata of the rank files that `shardwire reshard` writes. docs/checkpoints.md has the
// format.

#include "shardwire/tensor/local_tensors.hpp"

namespace shardwire {

/// What a rank file says about itself and the other files of its set.
struct rank_header {
  /// The same in all files of one set, and in no others. The first release wrote none.
  std::string set;
  mesh_shape mesh;
  int64_t rank = 0;
  int64_t model_tensors = 0;            ///< How many tensors the set holds. 0: not recorded.
  std::map<std::string, int64_t> files; ///< The size of each embedded file.
};

/// What one tensor of a rank file holds of one tensor of the model.
struct stored_shard : tensor_info {
  size_t holder = 0; ///< Among the file's tensors.
  std::vector<stored_piece> pieces;
};

struct rank_metadata : rank_header {
  std::vector<stored_shard> shards; ///< In the order of their holders.
};

/// The key of the safetensors metadata that has the JSON text.
inline constexpr const char* rank_metadata_key = "shardwire";

/// Checks that each box lies within its tensor, and within the file's bytes for it.
expected<rank_metadata> read_rank_metadata(const std::shared_ptr<const safetensors_file>& file);

/// The JSON text that says where a rank's tensors lie in the model's.
std::string describe_rank_tensors(const checkpoint& model, std::span<const tensor_group> groups,
                                  std::span<const local_tensor> tensors);

/// The whole JSON text, with that of `describe_rank_tensors` in it.
std::string describe_rank(const rank_header& header, const std::string& tensors);

/// How many of the model's tensors the rank files of a layout hold between them.
int64_t count_stored_tensors(const checkpoint& model, std::span<const tensor_group> groups);

} // namespace shardwire
