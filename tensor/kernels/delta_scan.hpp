#pragma once

#include "shardwire/tensor/core/box.hpp"
#include "shardwire/tensor/kernels/delta.hpp"
#include "shardwire/tensor/kernels/digest.hpp"

namespace shardwire {

/// One slab of a tensor, with a copy of how it was, and the boxes whose readers want to know what
/// has changed. All boxes count in the whole tensor.
struct delta_scan {
  enum class task : uint8_t {
    fill,    ///< The copy has nothing yet.
    compare, ///< It has an earlier version.
    digest,  ///< It has this version.
  };

  struct reader {
    box region;
    bool wants_delta = false; ///< It is cleared if too much has changed.
    /// For its part of the slab. Positions count in `region`, so the slabs' deltas can be joined.
    std::string delta;
    digest sum = 0;
  };

  task what = task::fill;
  dims whole;
  box region;
  view copy; ///< Dense, and in the dtype that the readers take.
  std::string tensor;
  std::vector<reader> readers;
};

/// Brings a copy on the host up to `now`, which is the slab in host memory, in any strides and
/// dtype. Deltas and digests describe the copy, so they agree even if `now` changes meanwhile.
expected<void> scan_slab(delta_scan& scan, const view& now);

/// With more changes than this, a slab is not worth a delta.
int64_t most_changes_in(const delta_scan& scan);

/// Gives the readers the deltas that `scan_slab` would, for changes that a GPU has found. Their
/// positions count in the slab, and rise.
void encode_slab(delta_scan& scan, std::span<const element_change> changes);

} // namespace shardwire
