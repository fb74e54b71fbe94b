#pragma once

/// A subscriber's `quantize` option and `shardwire reshard --quantize` take one of six formats.
/// Each stores a tensor `NAME` as *codes*, which are the quantised values, and one or two tensors
/// of scales. The last two dimensions of `NAME` are a matrix of `[N, K]`. Any dimensions before
/// them count the matrices of a stack, such as experts.
///
/// | Format | Codes | One scale for each | Scales |
/// |---|---|---|---|
/// | `fp8_block` | E4M3 | block of 128 by 128 | `NAME_scale_inv`, F32 |
/// | `fp8_tensor` | E4M3 | matrix | `NAME_scale`, F32 |
/// | `fp8_channel` | E4M3 | row | `NAME_scale`, F32 |
/// | `mxfp8` | E4M3 | 32 columns of a row | `NAME_scale`, an exponent in a U8 |
/// | `mxfp4` | E2M1 | 32 columns of a row | `NAME_scale`, an exponent in a U8 |
/// | `nvfp4` | E2M1 | 16 columns of a row | `NAME_scale`, E4M3 |
///
/// `nvfp4` has one more scale for each matrix, `NAME_global_scale`, in F32.
///
/// Two E2M1 codes fill one U8, with the even column in the low four bits. So K must be even, and
/// the codes are a tensor of `[N, K/2]`. A checkpoint calls it `NAME_packed`, and a subscriber's
/// destination may be called `NAME` or `NAME_packed`. In place of U8, a destination may have
/// PyTorch's `float4_e2m1fn_x2` for these codes, or `float8_e8m0fnu` for exponents.
///
/// ### Rounding
///
/// Libraries round differently, so each format gives the same bits as one of them:
///
/// - `fp8_block` follows `per_block_cast_to_fp8` of vLLM 0.36. With `amax` as the largest magnitude
///   in a block, the scale is `s = max(amax, 1e-4) / 448`, and the code of `x` is `x * (1 / s)`,
///   rounded. The arithmetic is in F32.
/// - The other five follow compressed-tensors 0.20, when that is given the weight as F32. As there,
///   a negative zero becomes positive.
///
/// ### Fused layers
///
/// `fp8_tensor` and `nvfp4` have a scale for a whole matrix, and an engine that fuses several
/// layers needs the same scale for all of them. The subscriber's option `fused` lists such groups
/// of layers by the last parts of their names, as in `[("w1", "w3")]`. The default groups are:
///
/// - `q_proj`, `k_proj` and `v_proj`
/// - `gate_proj` and `up_proj`
/// - `wq`, `wk` and `wv`
/// - `w1` and `w3`
/// - `q_a_proj` and `kv_a_proj_with_mqa`
/// - `in_proj_qkv` and `in_proj_z`
/// - `in_proj_b` and `in_proj_a`
///
/// Tensors whose scales have the very same destination share a scale too.

// The functions here quantise one box of a tensor to the bits that the whole tensor would give
// there. First every holder measures its box, then the values are merged, and then each holder
// quantises its box. quantise_terms.hpp has the arithmetic.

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
