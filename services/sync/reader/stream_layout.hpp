#pragma once

#include "shardwire/services/sync/listing.hpp"
#include "shardwire/services/sync/weight_stream.hpp"
#include "shardwire/tensor/plan/read_plan.hpp"

namespace shardwire::sync {

/// What a stream gives, in order, and in which batches it fetches that.
struct stream_layout {
  struct item {
    uint32_t name = 0; ///< In `wanted`.
    dtype type = dtype::u8;
    dims shape;
    uint32_t batch = 0;
  };

  struct batch {
    uint32_t first = 0; ///< Of its items.
    uint32_t count = 0;
    int64_t cost = 0; ///< As `stream_queue` counts.
  };

  /// A batch costs no more than `largest_batch`, unless it is one tensor.
  static expected<stream_layout> of(const catalog_list& offers, const stream_options& options,
                                    int64_t largest_batch);

  /// `wanted`, with each buffer counted from the first of its batch.
  catalog numbered_by_batch() const;

  /// One source's reads of a plan for `wanted`, by batch.
  std::map<uint32_t, std::vector<planned_read>> divide(
      const std::vector<planned_read>& reads) const;

  /// Each item is the buffer with its number, so even tied names get memory of their own.
  catalog wanted;
  std::vector<item> items;
  std::vector<batch> batches; ///< At least one.
};

} // namespace shardwire::sync
