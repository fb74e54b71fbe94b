#pragma once

#include "shardwire/tensor/io/model_files.hpp"
#include "shardwire/tensor/layout/layout.hpp"

namespace shardwire {

struct hf_folder_options {
  int64_t max_shard_bytes = 0; ///< A larger tensor gets a file of its own.
  int64_t buffer_bytes = 0;    ///< The most of the model that is in memory at a time.
  /// Is told how many more bytes are written, and may stop the work.
  std::function<expected<void>(int64_t bytes)> progress;
};

/// Refuses a layout that does more than cast and ignore tensors on one rank.
expected<void> check_hf_layout(const checkpoint& model, const layout& where);

/// Writes the weights, their index and the other files into an empty folder, as `from_pretrained`
/// reads them. The layout has passed `check_hf_layout`. Gives the paths of the weights.
expected<std::vector<std::filesystem::path>> write_hf_folder(const std::filesystem::path& folder,
                                                             const checkpoint& model,
                                                             const layout& where,
                                                             const model_files& files,
                                                             const hf_folder_options& options);

} // namespace shardwire
