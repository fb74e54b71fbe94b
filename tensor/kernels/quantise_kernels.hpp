#pragma once

// The vector loops of "quantise.hpp".

#include <array>
#include <cstddef>

#include "shardwire/tensor/kernels/quantise_terms.hpp"

namespace shardwire {

/// The most columns of a strip. Each of its rows is a multiple of `strip_step` columns.
inline constexpr int64_t strip_columns = 2048;
inline constexpr int64_t strip_step = 16;

/// The rows of some whole blocks that lie side by side, as F32 or BF16.
struct strip {
  const std::byte* data = nullptr;
  bool is_bf16 = false;
  int64_t row_bytes = 0; ///< From one row to the next.
  int64_t rows = 0;
  int64_t blocks = 0;
  int64_t block_columns = 0;
};

/// Room for a number for each block of a strip, and for the vectors that they are reduced from.
template <class T>
using strip_array = std::array<T, strip_columns + 4 * strip_step>;

/// Finds the bits of each block's largest magnitude, which is a NaN's if there is one.
void find_block_maxima(const strip& from, strip_array<uint32_t>& maxima);

/// Applies `scale_of` to the first `blocks` maxima, and gives the largest of those.
uint32_t find_block_scales(quant_format format, const strip_array<uint32_t>& maxima, int64_t blocks,
                           float global_scale, strip_array<uint32_t>& stored,
                           strip_array<float>& factors);

/// Writes each row's codes. It prefetches the memory `ahead` bytes on, at the same pace.
void encode_strip(quant_format format, const strip& from, const float* factors, std::byte* codes,
                  int64_t code_row_bytes, int64_t ahead);

} // namespace shardwire
