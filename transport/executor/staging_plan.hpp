#pragma once

#include <string_view>

#include "shardwire/tensor/core/geometry.hpp"

namespace shardwire {

/// A ring has this many slots, so that packing and reading overlap.
inline constexpr uint32_t ring_slots = 4;

/// How a staging budget is divided. A subscriber has rings too, for those that it relays to.
struct staging_plan {
  int64_t slot_bytes = 0;
  int64_t rings = 0;         ///< One for each reader that is being packed for.
  int64_t landing_slots = 0; ///< For packed bytes whose destination has short rows too.
  bool is_on_host = false;   ///< And not beside the weights.

  static expected<staging_plan> within(int64_t budget);

  int64_t ring_bytes() const;
};

/// Below this many bytes a row is cheaper to pack than to read over that back end.
int64_t shortest_direct_run(std::string_view transport, bool mappable);

/// From mapped memory the reader casts as it copies, which saves a pass through the ring.
bool is_cast_by_reader(const geometry& from, const geometry& to, std::string_view transport,
                       bool mappable);

/// How many contiguous runs packed bytes for this destination fall into.
int64_t runs_of(const geometry& target);

/// Whether packed bytes should land in a slot with one read, and be scattered from there.
bool needs_landing(std::string_view transport, int64_t bytes, int64_t runs);

} // namespace shardwire
