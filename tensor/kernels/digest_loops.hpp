#pragma once

#include <array>

#include "shardwire/tensor/kernels/copy_loop.hpp"
#include "shardwire/tensor/kernels/digest.hpp"
#include "shardwire/tensor/kernels/digest_terms.hpp"

namespace shardwire {

/// A part as nested loops over its elements. A loop's source stride is in bytes of memory, and its
/// target stride is in positions. Unlike a `copy_pattern`, it allocates nothing.
struct digest_loops {
  /// Which stride the innermost loop of a full digest has least of. A sampled one is row-major.
  enum class order : uint8_t { by_position, by_address };

  /// One object can serve part after part. Loops that continue each other are merged.
  void assign(const digest_part& part, order wanted);

  copy_loop& innermost() { return loops[depth - 1]; }

  const std::byte* data = nullptr; ///< Where the loops start.
  int64_t first = 0;               ///< The position there.
  sample_grid grid;
  int64_t depth = 0;                           ///< At least 1, unless the part is empty.
  std::array<copy_loop, max_dimensions> loops; ///< Outermost first.
};

} // namespace shardwire
