#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <vector>

#include "shardwire/tensor/json.hpp"
#include "shardwire/tensor/placement.hpp"
#include "shardwire/tensor/safetensors.hpp"

namespace shardwire {

/// A box of a tensor, and where a file has it.
struct stored_piece {
  box region;
  std::shared_ptr<const safetensors_file> file;
  int64_t position = 0; ///< The byte of the file from which `within` counts.
  geometry within;      ///< In the shape of `region`.
};

struct checkpoint_tensor : tensor_info {
  std::vector<stored_piece> pieces; ///< They cover the tensor, and do not overlap.

  /// Reads a box into a view of that shape.
  expected<void> read(const box& region, const view& target) const;

  /// Reads one rank's shard, and nothing else, into a view of the shard's shape.
  expected<void> load(const shard& held, const view& target) const;
};

/// A model on disk: a `.safetensors` file, or a Hugging Face folder with or without an index.
struct checkpoint {
  std::vector<checkpoint_tensor> tensors;           ///< Sorted by name.
  std::optional<std::filesystem::path> config_file; ///< The `config.json` beside the weights.

  /// The model's `config.json`, or null if it has none.
  expected<json> read_config() const;

  /// Reads headers only.
  static expected<checkpoint> open(const std::filesystem::path& path);

  /// Also takes files that end anywhere after their headers, whose tensors then cannot be loaded.
  static expected<checkpoint> open_headers(const std::filesystem::path& path);
};

} // namespace shardwire
