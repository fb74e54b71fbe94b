#pragma once

/// A model is a path on this host: a `.safetensors` file, an index file, or a folder. Nothing is
/// downloaded. In a folder, Shardwire uses the first of these that it finds:
///
/// 1. `model.safetensors.index.json`
/// 2. `model.safetensors`
/// 3. Any other `*.safetensors.index.json`. If there are several, you must name one.
/// 4. All `.safetensors` files, which may be rank files.
/// 5. The subfolder `sharded`.
///
/// With an index, the model consists of the tensors that the index lists, each from the file that
/// it names. An index that was copied beside rank files or `model.safetensors` is skipped if none
/// of its files is there. An index may not name a file outside its folder, with `..` or an absolute
/// path. Symbolic links are followed wherever they lead, because Hugging Face's cache consists of
/// them.
///
/// The `config.json` beside the weights is read as Python reads it. It may have `Infinity`, `NaN`
/// and repeated keys, of which the last counts.
///
/// Every dtype of safetensors works, and so do empty tensors and scalars. `F4` values are moved in
/// groups of 2 and `F6_*` values in groups of 4, which fill whole bytes. The last dimension of such
/// a tensor therefore counts groups, as in PyTorch, and each row must end on a whole byte.
///
/// A model may have up to 4,000,000 tensors, each with up to 32 dimensions and a name of up to
/// 65,536 bytes. The header of a safetensors file may have up to 100,000,000 bytes, which is the
/// format's own limit.

// However a model is stored, each of its tensors is a list of boxes in files, which `tile_pieces`
// proves to hold every element once. In `shardwire reshard`, only the launcher reads the headers,
// and it tells each source where that source's shards lie. Otherwise the time would grow with the
// number of ranks times the number of files.

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "shardwire/base/encoding/json.hpp"
#include "shardwire/tensor/io/safetensors.hpp"
#include "shardwire/tensor/layout/placement.hpp"

namespace shardwire {

/// Internal. A box of a tensor, and where a file has it.
struct stored_piece {
  box region;
  std::shared_ptr<const safetensors_file> file;
  int64_t position = 0; ///< The byte of the file from which `within` counts.
  geometry within;      ///< In the shape of `region`.
};

/// One whole tensor of a model on disk, however many files hold it. It has a `name`, a `type` and a
/// `shape`.
struct checkpoint_tensor : tensor_info {
  /// Internal. They cover the tensor, and do not overlap. A tensor with no elements may have none.
  std::vector<stored_piece> pieces;
  /// Internal. Replaces `pieces` in a tensor that is made from others as it is read.
  std::function<expected<void>(const box& region, const view& target)> compute;

  /// Reads the box `region` into `target`, a view of host memory with the box's shape and the
  /// tensor's dtype. It blocks until the bytes are there. Fails with `errc::invalid_argument` if
  /// the box lies outside the tensor, and with `errc::io` if a file cannot be read.
  expected<void> read(const box& region, const view& target) const;

  /// As `read`, for the shard `held`. `target` has the shard's shape.
  expected<void> load(const shard& held, const view& target) const;
};

/// A model on disk: a `.safetensors` file, a Hugging Face folder with or without an index, or a
/// folder of rank files from `shardwire reshard` or `torch.distributed.checkpoint`. It keeps the
/// files open, and they must not change meanwhile. Any number of threads may read from one that was
/// opened from files.
struct checkpoint {
  /// The model's tensors, sorted by name.
  std::vector<checkpoint_tensor> tensors;
  /// Internal. The `config.json` beside the weights.
  std::optional<std::filesystem::path> config_file;
  /// Internal. Replaces the text of that file.
  std::optional<std::string> config_text;
  /// Internal. Where the tokenizer's files and the like may lie. An earlier folder takes
  /// precedence.
  std::vector<std::filesystem::path> folders;
  /// Internal. In the order of their ranks. Empty for a model that is stored whole.
  std::vector<std::shared_ptr<const safetensors_file>> rank_files;
  /// Internal. The size of each file that is embedded in the metadata of `rank_files`.
  std::map<std::string, int64_t> embedded_files;

  /// Reads the model's `config.json`. Returns null if it has none. Fails with
  /// `errc::invalid_argument` if the file is not valid JSON.
  expected<json> read_config() const;

  /// Opens the model at `path`. It blocks while it reads the headers, and compares the bytes of
  /// whatever several rank files hold. Fails with `errc::invalid_argument` if a file is missing,
  /// damaged or from another checkpoint, and with `errc::limit` if the process cannot open so many
  /// files.
  static expected<checkpoint> open(const std::filesystem::path& path);

  /// As `open`, but compares only samples of the replicas, so that its cost does not grow with the
  /// model's size.
  static expected<checkpoint> open_sampling(const std::filesystem::path& path);

  /// As `open`, but reads only the headers, and so also accepts files that end anywhere after them.
  static expected<checkpoint> open_headers(const std::filesystem::path& path);
};

} // namespace shardwire
