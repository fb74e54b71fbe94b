#include "shardwire/tensor/core/dtype.hpp"

#include <array>

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"

namespace shardwire {
namespace {

constexpr auto table = std::to_array<dtype_traits>({
    {dtype::boolean, "BOOL", "bool", 1, 1, false},
    {dtype::u8, "U8", "uint8", 1, 1, false},
    {dtype::i8, "I8", "int8", 1, 1, false},
    {dtype::u16, "U16", "uint16", 2, 1, false},
    {dtype::i16, "I16", "int16", 2, 1, false},
    {dtype::u32, "U32", "uint32", 4, 1, false},
    {dtype::i32, "I32", "int32", 4, 1, false},
    {dtype::u64, "U64", "uint64", 8, 1, false},
    {dtype::i64, "I64", "int64", 8, 1, false},
    {dtype::f16, "F16", "float16", 2, 1, true},
    {dtype::bf16, "BF16", "bfloat16", 2, 1, true},
    {dtype::f32, "F32", "float32", 4, 1, true},
    {dtype::f64, "F64", "float64", 8, 1, true},
    {dtype::c64, "C64", "complex64", 8, 1, false},
    {dtype::f8_e4m3, "F8_E4M3", "float8_e4m3fn", 1, 1, true},
    {dtype::f8_e5m2, "F8_E5M2", "float8_e5m2", 1, 1, true},
    {dtype::f8_e8m0, "F8_E8M0", "float8_e8m0fnu", 1, 1, true},
    {dtype::f8_e4m3fnuz, "F8_E4M3FNUZ", "float8_e4m3fnuz", 1, 1, true},
    {dtype::f8_e5m2fnuz, "F8_E5M2FNUZ", "float8_e5m2fnuz", 1, 1, true},
    {dtype::f4_x2, "F4", "float4_e2m1fn_x2", 1, 2, true},
    {dtype::f6_e2m3_x4, "F6_E2M3", "", 3, 4, true},
    {dtype::f6_e3m2_x4, "F6_E3M2", "", 3, 4, true},
});

} // namespace

std::span<const dtype_traits> all_dtypes() {
  return table;
}

const dtype_traits& traits_of(dtype type) {
  return table[static_cast<size_t>(type)];
}

expected<dtype> parse_dtype(std::string_view name) {
  auto short_name = to_upper(name);
  if (short_name.starts_with("FP"))
    short_name.erase(1, 1);
  for (const auto& entry : table)
    if (short_name == entry.name || (!name.empty() && to_lower(name) == entry.torch_name))
      return entry.type;
  std::string known;
  for (const auto& entry : table)
    known += fmt::format("{}{}", known.empty() ? "" : ", ", entry.name);
  return fail(errc::invalid_argument, "unknown dtype '{}'; use one of {}", name, known);
}

} // namespace shardwire
