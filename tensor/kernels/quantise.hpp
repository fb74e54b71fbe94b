#pragma once

// Quantising one box of a tensor to the bits that the whole tensor would give there. First every
// holder measures its box, then the values are merged, and then each quantises its box.

#include "shardwire/tensor/core/view.hpp"
#include "shardwire/tensor/kernels/quant_format.hpp"

namespace shardwire {

/// One box of a tensor, in any strides and any castable dtype.
struct quantise_source {
  quantised_box place;
  view memory;
  std::string tensor; ///< What errors call it.
};

/// The three views are dense, on the source's device, and have the shapes of the place's `codes`,
/// `blocks` and `matrices`. One that the format lacks is left alone.
struct quantise_job {
  quantise_source from;
  std::vector<uint32_t> shared; ///< The merged values of `place.needed()`.
  view codes;
  view block_scales;
  view matrix_scales;
};

/// Some rows of one of a box's matrices, as a unit of work. It cuts no block that the box does not.
struct row_range {
  int64_t matrix = 0; ///< Counted within the box.
  int64_t begin = 0;  ///< These two count in the whole matrix.
  int64_t end = 0;
};

std::vector<row_range> row_ranges_of(const quantised_box& place);

// The rest is for host memory. Threads may work on different ranges of one box at once.

/// Raises `values`, which are those of `place.measured()` and begin as 0, by what these rows have.
void measure_rows(const quantise_source& from, row_range rows, std::span<uint32_t> values);

/// A NaN or an infinity is an error.
expected<void> quantise_rows(const quantise_job& job, row_range rows);

error not_finite_error(std::string tensor);

} // namespace shardwire
