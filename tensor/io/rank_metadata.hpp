#pragma once

/// A rank file is an ordinary safetensors file. The key `shardwire` of its metadata holds JSON text
/// that says where each local tensor lies in the whole one. Here rank 1 of 6 holds the middle third
/// of an embedding's rows:
///
/// ```json
/// {"version": 1, "mesh": "dp=2,tp=3", "rank": 1,
///  "set": "5b0c6f0e8a3d41c7b2e9d4f1a6c8e073", "model_tensors": 272,
///  "files": {"config.json": 704},
///  "tensors": {"model.embed_tokens.weight": {
///    "global_shape": [49152, 576],
///    "boxes": [{"offset": [16384, 0], "shape": [16384, 576], "local_offset": [0, 0]}]}}}
/// ```
///
/// | Key | Meaning |
/// |---|---|
/// | `version` | The version of this format. A file with a later version is refused. |
/// | `mesh`, `rank` | The layout's mesh, and the rank whose file this is. |
/// | `set` | A 128-bit hash of every rank's tensors and boxes, and of the embedded files. |
/// | `model_tensors` | How many of the model's tensors the ranks hold between them. |
/// | `files` | The size of each embedded file, in bytes. |
/// | `tensors` | An entry for each tensor of this file. |
///
/// `set` is a hash, and not a random number, so that equal runs write equal bytes.
///
/// An entry of `tensors` has the `global_shape` of the whole tensor, and a list of `boxes`. Each
/// box has a `shape`, its `offset` in the whole tensor, and its `local_offset` in the file's
/// tensor. The entry also has a `name` if the model's name for the tensor differs from the file's.
///
/// The entry of a fused, stacked or transposed tensor has a list of `sources`, one for each of the
/// model's tensors in it. Each source has a `name`, a `global_shape`, `boxes`, and the `view` of
/// the file's tensor in which those boxes lie: a `shape`, `strides` and an `offset`, counted in
/// elements. The entry also has `whole`, which is true if this rank holds all of the joined tensor.
///
/// safetensors cannot share memory between names, so each tied name is written as a tensor of its
/// own. If the model lacks a tied name, its entry has the `name` of the tensor that it is tied to.
///
/// The metadata key `shardwire.file.NAME` holds the embedded file NAME in Base64. Every rank has
/// the whole of a file of up to 64 KiB. A larger file is cut into equal parts, one for each rank,
/// in the order of the ranks.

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
