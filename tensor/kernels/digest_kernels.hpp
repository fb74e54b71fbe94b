#pragma once

// The vector loop of digests. It is apart because Highway compiles its file many times.

#include <cstddef>

#include "shardwire/tensor/kernels/copy_loop.hpp"

namespace shardwire {

/// The sum of the terms of `rows.count` rows of `count` elements of `size` bytes, which pass
/// `fits_in_words`. A row is contiguous both in memory and in the tensor. `rows` has the strides
/// from one to the next, in bytes and in positions.
uint64_t digest_rows(const std::byte* data, int64_t size, int64_t position, int64_t count,
                     const copy_loop& rows);

} // namespace shardwire
