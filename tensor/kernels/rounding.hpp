#pragma once

// One element's conversions, on bit patterns and in integers alone, so that they depend on no
// rounding mode or processor. They round to nearest, ties to even, as PyTorch does.

#include <cstdint>

namespace shardwire {

inline constexpr uint32_t f32_magnitude = 0x7FFF'FFFF;
inline constexpr uint32_t f32_infinity = 0x7F80'0000;
inline constexpr uint32_t f16_infinity = 0x7C00;
inline constexpr uint32_t f16_quiet_nan = 0x7E00;
/// What PyTorch makes of any NaN in a contiguous tensor on x86-64. Its other paths give other NaNs.
inline constexpr uint32_t bf16_nan = 0xFFFF;
/// The difference between the two exponent biases, in place in an F32.
inline constexpr uint32_t f16_rebias = 112U << 23;
/// The smallest normal F16, as an F32.
inline constexpr uint32_t f16_smallest_normal = 113U << 23;

constexpr uint32_t shift_to_nearest_even(uint32_t value, uint32_t places) {
  return (value + (1U << (places - 1)) - 1 + (value >> places & 1)) >> places;
}

constexpr uint16_t f32_to_bf16(uint32_t bits) {
  return (bits & f32_magnitude) > f32_infinity ? bf16_nan : shift_to_nearest_even(bits, 16);
}

constexpr uint16_t f32_to_f16(uint32_t bits) {
  uint32_t sign = bits >> 16 & 0x8000;
  uint32_t magnitude = bits & f32_magnitude;
  if (magnitude > f32_infinity)
    return sign | f16_quiet_nan | (magnitude >> 13 & 0x3FF);
  if (magnitude >= f16_smallest_normal) {
    uint32_t rounded = shift_to_nearest_even(magnitude - f16_rebias, 13);
    return sign | (rounded < f16_infinity ? rounded : f16_infinity);
  }
  uint32_t places = 126 - (magnitude >> 23);
  uint32_t significand = (magnitude & 0x7F'FFFF) | 0x80'0000;
  return sign | (places > 24 ? 0 : shift_to_nearest_even(significand, places));
}

constexpr uint32_t bf16_to_f32(uint16_t bits) {
  return uint32_t{bits} << 16;
}

constexpr uint32_t f16_to_f32(uint16_t bits) {
  uint32_t sign = (bits & 0x8000U) << 16;
  uint32_t magnitude = (bits & 0x7FFFU) << 13;
  if (magnitude >= f16_infinity << 13)
    return sign | f32_infinity | magnitude | (magnitude > f16_infinity << 13 ? 0x40'0000 : 0);
  if (magnitude == 0)
    return sign;
  uint32_t rebias = f16_rebias;
  for (; magnitude < 0x80'0000; magnitude <<= 1)
    rebias -= 1U << 23;
  return sign | (magnitude + rebias);
}

} // namespace shardwire
