#pragma once

#include <cstddef>

#include "shardwire/tensor/kernels/copy_loop.hpp"

namespace shardwire {

/// Copies a tile of elements of `size` bytes into contiguous rows that are `pitch` bytes apart.
/// `along` goes along a row, and `across` from one to the next; their target strides are not used.
/// It is fastest for a transpose, where the source is contiguous across the rows. It then
/// prefetches the tile that has the next rows.
void gather_rows(const std::byte* source, int64_t size, const copy_loop& along,
                 const copy_loop& across, std::byte* target, int64_t pitch);

} // namespace shardwire
