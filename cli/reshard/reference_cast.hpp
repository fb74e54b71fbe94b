#pragma once

// The verifier's own copy and cast: plain loops that share nothing with the kernels that they
// check.

#include <cstddef>
#include <optional>

#include "shardwire/tensor/core/geometry.hpp"

namespace shardwire {

struct strided_elements {
  dtype type = dtype::u8;
  std::byte* first = nullptr;
  dims steps; ///< Strides, in bytes.
};

/// Copies elements, and converts them if the dtypes differ, which only castable ones may. Stops at
/// a finite value that would become infinite, and returns it.
std::optional<double> reference_cast(dims shape, strided_elements from, strided_elements to);

} // namespace shardwire
