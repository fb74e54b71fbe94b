#pragma once

#include "shardwire/transport/executor/staging_pool.hpp"

namespace shardwire::staging {

/// A block of one item, and its place in a slot. It lies there densely, in the dtype and the
/// address order of its `leading` side. That is the side which no kernel gathers or scatters.
struct chunk_part {
  size_t item = 0;
  geometry leading;
  geometry other;
  int64_t position = 0;

  /// Relative to the slot.
  geometry packed() const;

  /// The packed block as the CPU sees it, and as a GPU does. Neither keeps the slot taken.
  view on_host(const staging_slot& in) const { return in->bytes.with(packed()); }
  view on_device(const staging_slot& in) const { return {in->on_device, packed()}; }
};

/// What one slot carries.
using chunk = std::vector<chunk_part>;

/// Cuts the items of a transfer into chunks that each fit one slot.
class chunk_list {
public:
  explicit chunk_list(int64_t slot_bytes) : slot_bytes_(slot_bytes) {}

  /// An empty item has a part too, so that its buffer is checked.
  void add(size_t item, const geometry& leading, const geometry& other);

  std::vector<chunk> chunks;

private:
  int64_t slot_bytes_;
  int64_t used_ = 0;
};

} // namespace shardwire::staging
