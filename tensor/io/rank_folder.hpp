#pragma once

/// A model may also be a folder with one or more files for each rank, written by
/// `shardwire reshard` or by `torch.distributed.checkpoint`. Shardwire reads such a folder as one
/// whole model.
///
/// ### Rank files of `shardwire reshard`
///
/// `shardwire reshard --out` writes `rank-N.safetensors` for each destination rank. Resharding a
/// model to any layout and back restores every tensor's name, shape and bytes, even if the layout
/// fuses, stacks, transposes, renames or ties it. Only what a layout casts or ignores is lost. A
/// tied name that the original model lacked is written to the rank files, but is not read back from
/// them.
///
/// Rank files describe themselves, so `--from` need not describe them. Without `--from`, the model
/// is spread evenly over enough source ranks to keep each share near the setting `staging_budget`.
/// There are at most 64 sources, or one for each file if there are more files.
///
/// These faults are refused with exit status 2, and the message names the file:
///
/// - A rank's file is missing, or is there twice. Each file records the mesh and its own rank, so
///   the files' names do not matter.
/// - A file is from another checkpoint, layout or dtype. Each file records a hash of its whole set.
/// - Replicas differ. `shardwire reshard` compares their bytes, but `shardwire plan` reads only the
///   headers and cannot see this.
///
/// A single rank file is accepted as a model only if it holds all of it, as with `dp`.
///
/// ### Rank files of the first release
///
/// The first release wrote no `set` into the metadata. Its files can still be read, with these
/// limits:
///
/// - Their meshes, shapes, dtypes and replicas are compared. But a mix of files from two
///   checkpoints goes unnoticed if both have the same layout and no replica differs.
/// - They embed no other files, so put `config.json` and the tokenizer beside them.
/// - A tensor that the layout only renamed keeps its new name.
/// - A tied name becomes a tensor of its own. The exception is `lm_head.weight`, which is dropped
///   if `config.json` has `"tie_word_embeddings": true`.
///
/// ### Files of `torch.distributed.checkpoint`
///
/// `HuggingFaceStorageWriter(path, save_distributed=True)` writes files such as
/// `shard-00001-model-00001-of-00001.safetensors`. They go into `path/sharded` if the writer also
/// consolidates them. Name either folder, and do not rename the files. `config.json` and the
/// tokenizer may lie in either folder. PyTorch's default format, with `.distcp` files, is not
/// supported.
///
/// These files record each shard's offset, but neither the whole shapes nor the number of ranks.
/// Shardwire refuses a hole or an overlap in a tensor, and a gap in the files' numbers. A rank that
/// has nothing to save writes no file, so put an empty safetensors file in its place.
///
/// If the files of the *last* ranks are missing, there is no hole: the tensors only look smaller.
/// So Shardwire also refuses a folder with any of these signs:
///
/// - The embedding, the output head, a norm, `q_proj`, `up_proj` or the stacked experts are smaller
///   than `config.json` says, by whole shards.
/// - There are fewer layers or experts than `config.json` says, or a tensor that it implies is
///   missing.
/// - The matrices of an MLP, or the embedding and the head, differ in size by whole shards.
/// - A layer lacks a projection or a norm that the other layers have.
/// - A norm is shorter than the embedding is wide.
/// - The last of three or more ranks lacks one of its several files.
///
/// If such a folder is in fact complete, add an empty safetensors file with the next rank's number.
/// That turns off all of these checks but the last.
///
/// The checks rely on the tensor names of transformers' language models. With other names, the loss
/// of the last ranks cannot be detected. Nor can a file from another step of the same job, since
/// PyTorch records nothing about the step and saves no replicas.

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
