#pragma once

// Makes one model of the files that the ranks of a job wrote.

#include "shardwire/tensor/io/checkpoint.hpp"

namespace shardwire {

using opened_files = std::vector<std::shared_ptr<const safetensors_file>>;

struct rank_file_options {
  bool is_folder = true; ///< Otherwise the user chose the files, by name or with an index.
  bool has_data = true;  ///< Otherwise only headers may be read.
  bool samples_replicas = false;
};

/// Whether `shardwire reshard` wrote it.
bool is_rank_file(const safetensors_file& file);

/// Whether `torch.distributed.checkpoint` wrote it for one of several ranks.
bool is_dcp_shard(const safetensors_file& file);

/// Where PyTorch puts its ranks' files when it is asked to consolidate them afterwards.
inline constexpr std::string_view dcp_subfolder = "sharded";

/// These give `model`, which already knows its folders, its tensors and its rank files. They name
/// a file that is missing, repeated or foreign.
expected<void> join_rank_files(const opened_files& files, const rank_file_options& options,
                               checkpoint& model);
expected<void> join_dcp_shards(const opened_files& files, const rank_file_options& options,
                               checkpoint& model);

} // namespace shardwire
