#pragma once

#include <atomic>

#include "shardwire/cli/reshard/verifier.hpp"
#include "shardwire/tensor/io/rank_metadata.hpp"

namespace shardwire {

/// One rank's shards of a model, side by side in one block of shareable memory.
class local_shards {
public:
  static expected<local_shards> allocate(checkpoint model, const layout& where, int64_t rank);

  const view& block() const { return block_; }

  /// In `block`, or in a copy of it.
  weights as_weights(const view& copy) const;

  /// Adds to `progress` as bytes arrive.
  expected<void> load(std::atomic<int64_t>& progress) const;

  void poison(uint8_t value) const;
  digest_map digests() const;

  /// Where they lie in the model's tensors, as the file's metadata says it.
  std::string describe() const;

  /// Leaves out the largest entries of `embedded` while the header is too long for the format.
  expected<void> save(const std::filesystem::path& file, const rank_header& header,
                      std::map<std::string, std::string> embedded) const;

private:
  view block_;
  checkpoint model_;
  std::vector<tensor_group> groups_;
  std::vector<local_tensor> tensors_;
  std::vector<view> memory_; ///< Of each of `tensors_`.
};

/// 32 hexadecimal digits.
std::string hash_of_text(std::string_view text);

/// The bytes that each rank of a layout holds.
expected<dims> bytes_per_rank(const checkpoint& model, const layout& where);

} // namespace shardwire
