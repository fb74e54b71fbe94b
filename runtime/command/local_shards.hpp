#pragma once

#include <atomic>

#include "shardwire/actors/advertisement.hpp"
#include "shardwire/runtime/command/verifier.hpp"

namespace shardwire {

/// One rank's shards of a model, side by side in one block of shareable memory.
class local_shards {
public:
  static expected<local_shards> allocate(const checkpoint& model, const layout& where,
                                         int64_t rank);

  const std::vector<held_tensor>& tensors() const { return tensors_; }

  /// Adds to `progress` as bytes arrive.
  expected<void> load(std::atomic<int64_t>& progress) const;

  /// Each `buffer` is an index into `tensors`.
  expected<manifest> bindings() const;

  void poison(uint8_t value) const;
  digest_map digests() const;

  /// With global shapes and boxes in the metadata.
  expected<void> save(const std::filesystem::path& file) const;

private:
  view block_;
  std::vector<held_tensor> tensors_;
  std::vector<checkpoint_tensor> stored_;
  mesh_shape mesh_;
  int64_t rank_ = 0;
};

/// The bytes that each rank of a layout holds.
dims bytes_per_rank(const checkpoint& model, const layout& where);

} // namespace shardwire
