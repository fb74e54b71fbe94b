#pragma once

/// The element types of tensors. Every function here may be called from any thread.

#include <cstdint>
#include <span>
#include <string_view>

#include "shardwire/base/error.hpp"

namespace shardwire {

/// Every element type of safetensors. Types narrower than a byte are packed: one element is the
/// shortest group of values that fills whole bytes. The enumerators' numbers are stored in handles
/// and never change.
enum class dtype : uint8_t {
  /// A boolean in one byte.
  boolean,
  /// Unsigned and signed integers of 8 bits.
  u8,
  i8,
  /// Unsigned and signed integers of 16 bits.
  u16,
  i16,
  /// Unsigned and signed integers of 32 bits.
  u32,
  i32,
  /// Unsigned and signed integers of 64 bits.
  u64,
  i64,
  /// IEEE half precision.
  f16,
  /// bfloat16.
  bf16,
  /// IEEE single precision.
  f32,
  /// IEEE double precision.
  f64,
  /// A complex number of two F32s.
  c64,
  /// PyTorch's `float8_e4m3fn`.
  f8_e4m3,
  /// PyTorch's `float8_e5m2`.
  f8_e5m2,
  /// PyTorch's `float8_e8m0fnu`: a power of two, as the MX formats use for scales.
  f8_e8m0,
  /// PyTorch's `float8_e4m3fnuz`.
  f8_e4m3fnuz,
  /// PyTorch's `float8_e5m2fnuz`.
  f8_e5m2fnuz,
  /// Two E2M1 values in one byte, as in PyTorch's `float4_e2m1fn_x2`.
  f4_x2,
  /// Four E2M3 or E3M2 values in three bytes. PyTorch has neither type.
  f6_e2m3_x4,
  f6_e3m2_x4,
};

/// The names and sizes of one dtype.
struct dtype_traits {
  /// The dtype that is described.
  dtype type;
  /// Its name in safetensors, such as "BF16".
  std::string_view name;
  /// Its name in PyTorch, such as "bfloat16". Empty if PyTorch has no such type.
  std::string_view torch_name;
  /// The bytes in one element.
  int size;
  /// How many numbers one element holds. It is 1 except in the packed types.
  int values;
  /// Whether it is a real floating-point type, of any width.
  bool floating;
};

/// The traits of every dtype, in the order of the enumerators.
std::span<const dtype_traits> all_dtypes();

/// Internal. Whether a number that came from a peer names a dtype.
inline bool is_known_value(dtype type) {
  return static_cast<size_t>(type) < all_dtypes().size();
}

/// The names and sizes of `type`.
const dtype_traits& traits_of(dtype type);

/// The bytes in one element of `type`.
inline int64_t size_of(dtype type) {
  return traits_of(type).size;
}

/// The name of `type` in safetensors, such as "BF16".
inline std::string_view to_string(dtype type) {
  return traits_of(type).name;
}

/// The dtype called `name`, in any letter case. It accepts the spelling of safetensors ("F16"),
/// that of PyTorch ("float16"), and "fp" for the leading "F" ("fp16"). Fails with
/// `errc::invalid_argument`, which lists the known names, for any other.
expected<dtype> parse_dtype(std::string_view name);

} // namespace shardwire
