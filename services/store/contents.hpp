#pragma once

// Between a value's tensors and what its record says of them.

#include "shardwire/services/store/protocol.hpp"
#include "shardwire/tensor/plan/weight_catalog.hpp"
#include "shardwire/transport/buffers/handle.hpp"

namespace shardwire::storage {

contents describe(const weights& tensors, const catalog& copies);

/// The catalogs of a value's writers.
class value_index {
public:
  struct whole_tensor {
    dtype type = dtype::u8;
    dims shape;
  };

  static expected<value_index> of(const std::vector<share>& shares);

  expected<void> add(const contents& share);

  /// Refuses shards that leave a gap or do not belong together.
  expected<void> check_complete() const;

  std::vector<const catalog*> sources() const;

  std::vector<catalog> catalogs;
  std::map<std::string, whole_tensor> tensors;

private:
  std::string last_names_; ///< Writers with equal names share one list.
};

/// The blobs of one share, ready for transfers.
class opened_map {
public:
  static expected<opened_map> of(const storage_map& map);

  /// `within` counts from the buffer's first element.
  expected<handle> locate(uint32_t buffer, geometry within) const;
  const place& place_of(uint32_t buffer) const { return map_->blobs[map_->blob_of[buffer]].where; }

private:
  const storage_map* map_ = nullptr;
  std::vector<handle> handles_;
};

} // namespace shardwire::storage
