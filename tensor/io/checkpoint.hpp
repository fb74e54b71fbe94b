#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "shardwire/base/encoding/json.hpp"
#include "shardwire/tensor/io/safetensors.hpp"
#include "shardwire/tensor/layout/placement.hpp"

namespace shardwire {

/// A box of a tensor, and where a file has it.
struct stored_piece {
  box region;
  std::shared_ptr<const safetensors_file> file;
  int64_t position = 0; ///< The byte of the file from which `within` counts.
  geometry within;      ///< In the shape of `region`.
};

struct checkpoint_tensor : tensor_info {
  /// They cover the tensor, and do not overlap. A tensor with no elements may have none.
  std::vector<stored_piece> pieces;
  /// In place of pieces, for a tensor that is made from others as it is read.
  std::function<expected<void>(const box& region, const view& target)> compute;

  /// Reads a box into a view of that shape.
  expected<void> read(const box& region, const view& target) const;

  /// Reads one rank's shard, and nothing else, into a view of the shard's shape.
  expected<void> load(const shard& held, const view& target) const;
};

/// A model on disk: a `.safetensors` file, a Hugging Face folder with or without an index, or a
/// folder of rank files, from `shardwire reshard` or from `torch.distributed.checkpoint`.
struct checkpoint {
  std::vector<checkpoint_tensor> tensors;           ///< Sorted by name.
  std::optional<std::filesystem::path> config_file; ///< The `config.json` beside the weights.
  std::optional<std::string> config_text;           ///< In place of that file's.
  /// Where the tokenizer's files and the like may lie. An earlier folder goes before a later one.
  std::vector<std::filesystem::path> folders;
  /// In the order of their ranks. Empty for a model that is stored whole.
  std::vector<std::shared_ptr<const safetensors_file>> rank_files;
  /// The size of each file that travels in the metadata of `rank_files`.
  std::map<std::string, int64_t> embedded_files;

  /// The model's `config.json`, or null if it has none.
  expected<json> read_config() const;

  /// Reads the headers, and compares the bytes of whatever several rank files hold.
  static expected<checkpoint> open(const std::filesystem::path& path);

  /// Compares only samples of those, so that its cost does not grow with the model's bytes.
  static expected<checkpoint> open_sampling(const std::filesystem::path& path);

  /// Reads no tensor's bytes. So it also takes files that end anywhere after their headers.
  static expected<checkpoint> open_headers(const std::filesystem::path& path);
};

} // namespace shardwire
