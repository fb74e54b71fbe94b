#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "shardwire/base/error.hpp"

namespace shardwire {

/// Every element type of safetensors. The numbers travel in handles and never change.
/// Types narrower than a byte are packed: one element is the shortest group of whole bytes.
enum class dtype : uint8_t {
  boolean,
  u8,
  i8,
  u16,
  i16,
  u32,
  i32,
  u64,
  i64,
  f16,
  bf16,
  f32,
  f64,
  c64,
  f8_e4m3,
  f8_e5m2,
  f8_e8m0,
  f8_e4m3fnuz,
  f8_e5m2fnuz,
  f4_x2,
  f6_e2m3_x4,
  f6_e3m2_x4,
};

struct dtype_traits {
  dtype type;
  std::string_view name;       ///< As safetensors spells it.
  std::string_view torch_name; ///< As PyTorch spells it; empty if it has no such type.
  int size;                    ///< Bytes in one element.
  int values;                  ///< Numbers packed into one element.
  bool floating;
};

std::span<const dtype_traits> all_dtypes();

/// Whether a number that came from a peer names a dtype.
inline bool is_known_value(dtype type) {
  return static_cast<size_t>(type) < all_dtypes().size();
}

const dtype_traits& traits_of(dtype type);

inline int64_t size_of(dtype type) {
  return traits_of(type).size;
}

inline std::string_view to_string(dtype type) {
  return traits_of(type).name;
}

/// Takes safetensors' and PyTorch's spellings, and ones such as "fp16", in any letter case.
expected<dtype> parse_dtype(std::string_view name);

} // namespace shardwire
