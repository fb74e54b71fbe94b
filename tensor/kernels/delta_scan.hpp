#pragma once

#include "shardwire/tensor/core/box.hpp"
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
  view copy; ///< Dense, on the host, and in the dtype that the readers take.
  std::string tensor;
  std::vector<reader> readers;
};

/// Brings the copy up to `now`, which is the slab in host memory, in any strides and dtype. Deltas
/// and digests describe the copy, so they agree even if `now` changes meanwhile.
expected<void> scan_slab(delta_scan& scan, const view& now);

} // namespace shardwire
