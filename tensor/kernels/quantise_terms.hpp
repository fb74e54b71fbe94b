#pragma once

// The arithmetic of quantising, which the CPU's kernels and the GPU's share. `fp8_block` gives the
// bits of vLLM's `per_block_cast_to_fp8`, and the other formats those of compressed-tensors.

#include <cstdint>

#include "shardwire/tensor/kernels/rounding.hpp"

namespace shardwire {

/// A format that Shardwire quantises to. The enumerators' numbers are sent between processes.
enum class quant_format : uint8_t {
  /// E4M3 codes, with a scale for each block of 128 by 128.
  fp8_block,
  /// E4M3 codes, with one scale for each matrix.
  fp8_tensor,
  /// E4M3 codes, with a scale for each row.
  fp8_channel,
  /// E4M3 codes, with a power of two as the scale for each 32 columns of a row.
  mxfp8,
  /// E2M1 codes, with a power of two as the scale for each 32 columns of a row.
  mxfp4,
  /// E2M1 codes, with a scale for each 16 columns of a row, and one more for each matrix.
  nvfp4,
};

constexpr bool has_fp4_codes(quant_format format) {
  return format == quant_format::mxfp4 || format == quant_format::nvfp4;
}

constexpr float f32_of(uint32_t bits) {
  return __builtin_bit_cast(float, bits);
}

constexpr uint32_t bits_of(float value) {
  return __builtin_bit_cast(uint32_t, value);
}

/// A float of a few bits. Its magnitudes are given as the bits of F32s.
struct small_float {
  int dropped_bits = 0; ///< Of an F32's significand.
  uint32_t smallest_normal = 0;
  uint32_t largest = 0;
  int sign_place = 0;
};

inline constexpr small_float e4m3{20, bits_of(0x1p-6F), bits_of(448.0F), 7};
inline constexpr small_float e2m1{22, bits_of(1.0F), bits_of(6.0F), 3};

struct rounded_magnitude {
  uint32_t code = 0;
  float value = 0;
};

/// Clamps a magnitude, and rounds it to nearest, ties to even. An addition does the rounding: the
/// last place of the other term is worth one step of the small float.
constexpr rounded_magnitude round_magnitude(small_float type, uint32_t magnitude) {
  magnitude = magnitude < type.largest ? magnitude : type.largest;
  auto power = magnitude & f32_infinity;
  power = power > type.smallest_normal ? power : type.smallest_normal;
  auto term = power + (type.dropped_bits << 23);
  auto sum = f32_of(magnitude) + f32_of(term);
  return {bits_of(sum) - term + ((power - type.smallest_normal) >> type.dropped_bits),
          sum - f32_of(term)};
}

/// The references differ in this, and a product does not always round as a quotient does.
constexpr bool divides_by_scale(quant_format format) {
  return format == quant_format::fp8_tensor || format == quant_format::fp8_channel ||
         format == quant_format::nvfp4;
}

/// compressed-tensors adds a zero point of 0, which makes a negative zero positive.
constexpr bool keeps_negative_zero(quant_format format) {
  return format == quant_format::fp8_block;
}

/// `factor` is that of the element's `block_scale`.
constexpr uint32_t code_of(quant_format format, float element, float factor) {
  auto scaled = bits_of(divides_by_scale(format) ? element / factor : element * factor);
  auto magnitude = scaled & f32_magnitude;
  auto sign = magnitude != 0 || keeps_negative_zero(format) ? scaled >> 31 : 0;
  if (has_fp4_codes(format))
    return round_magnitude(e2m1, magnitude).code | sign << e2m1.sign_place;
  return round_magnitude(e4m3, magnitude).code | sign << e4m3.sign_place;
}

struct block_scale {
  uint32_t stored = 0; ///< The bits of the scale tensor's element.
  float factor = 0;
};

/// NVFP4's scale for a whole matrix. Each `amax` is the bits of the largest magnitude.
constexpr float global_scale_of(uint32_t amax) {
  constexpr uint32_t smallest_normal = 1U << 23;
  auto scale = 1.0F / f32_of(amax > smallest_normal ? amax : smallest_normal) * (448.0F * 6.0F);
  return bits_of(scale) < f32_infinity ? scale : 1.0F;
}

/// Only NVFP4 uses `global_scale`.
constexpr block_scale scale_of(quant_format format, uint32_t amax, float global_scale) {
  if (format == quant_format::fp8_block) {
    auto scale = f32_of(amax > bits_of(1e-4F) ? amax : bits_of(1e-4F)) / 448.0F;
    return {bits_of(scale), 1.0F / scale};
  }
  if (format == quant_format::nvfp4) {
    auto scale = round_magnitude(e4m3, bits_of(global_scale * (f32_of(amax) / 6.0F)));
    constexpr auto for_zeros = round_magnitude(e4m3, bits_of(0.125F));
    auto value = scale.code == 0 ? bits_of(for_zeros.value) : bits_of(scale.value);
    return {scale.code == 0 ? for_zeros.code : scale.code, f32_of(value) / global_scale};
  }
  if (format == quant_format::mxfp8 || format == quant_format::mxfp4) {
    uint32_t exponent = (amax + (1U << 21)) >> 23; // It rises from a significand of 1.75 on.
    uint32_t of_largest_code = format == quant_format::mxfp8 ? 8 : 2;
    exponent = exponent > of_largest_code ? exponent - of_largest_code : 0;
    return {exponent, f32_of((254 - exponent) << 23)};
  }
  auto scale = bits_of(f32_of(amax) / 448.0F);
  scale = scale == 0 ? bits_of(0x1p-23F) : scale;
  return {scale, f32_of(scale)};
}

/// The bits of a scale that a whole matrix shares.
constexpr uint32_t matrix_scale_of(quant_format format, uint32_t amax) {
  return format == quant_format::nvfp4 ? bits_of(global_scale_of(amax))
                                       : scale_of(format, amax, 1).stored;
}

} // namespace shardwire
