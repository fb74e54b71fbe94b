#include "shardwire/runtime/member/numbers.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include <fmt/format.h>

#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/kernels/convert.hpp"

namespace shardwire {
namespace {

bool is_real(dtype type) {
  return type == dtype::f16 || type == dtype::bf16 || type == dtype::f32 || type == dtype::f64;
}

bool is_integer(dtype type) {
  return type <= dtype::i64;
}

expected<void> check_type(dtype type) {
  if (!is_real(type) && !is_integer(type))
    return fail(errc::invalid_argument,
                "{} holds no plain numbers; use f32, bf16, f16, f64 or an integer type",
                to_string(type));
  return {};
}

/// Wide enough for both I64 and U64.
long double integer_at(dtype type, const std::byte* element) {
  uint64_t bits = 0;
  std::memcpy(&bits, element, size_of(type));
  auto unused = 64 - 8 * size_of(type);
  if (to_string(type).starts_with('I'))
    return static_cast<long double>(static_cast<int64_t>(bits << unused) >> unused);
  return static_cast<long double>(bits);
}

view flat(const void* data, dtype type, int64_t count) {
  return view::dense(const_cast<void*>(data), type, {count}, nullptr);
}

} // namespace

expected<void> write_numbers(const view& tensor, const std::function<double(int64_t)>& number) {
  auto type = tensor.geometry.type;
  SHARDWIRE_CHECK(check_type(type));
  std::vector<double> block(4096);
  for (int64_t first = 0, total = tensor.geometry.elements(); first < total;
       first += std::ssize(block)) {
    auto count = std::min(std::ssize(block), total - first);
    auto* out = tensor.data() + first * size_of(type);
    for (int64_t i = 0; i < count; ++i) {
      block[i] = number(first + i);
      if (int64_t whole = type == dtype::boolean ? int64_t{block[i] != 0} : std::llround(block[i]);
          is_integer(type))
        std::memcpy(out + i * size_of(type), &whole, size_of(type));
    }
    if (is_real(type))
      SHARDWIRE_CHECK(convert(flat(block.data(), dtype::f64, count), flat(out, type, count)));
  }
  return {};
}

expected<std::vector<double>> read_numbers(const view& tensor) {
  auto type = tensor.geometry.type;
  SHARDWIRE_CHECK(check_type(type));
  std::vector<double> numbers(tensor.geometry.elements());
  if (is_real(type) && !numbers.empty())
    SHARDWIRE_CHECK(convert(flat(tensor.data(), type, std::ssize(numbers)),
                            flat(numbers.data(), dtype::f64, std::ssize(numbers))));
  for (size_t i = 0; i < numbers.size() && is_integer(type); ++i)
    numbers[i] = static_cast<double>(integer_at(type, tensor.data() + i * size_of(type)));
  return numbers;
}

std::string element_text(dtype type, const std::byte* element) {
  if (is_integer(type))
    return fmt::format("{:.0f}", integer_at(type, element));
  if (auto number = read_numbers(flat(element, type, 1)))
    return fmt::format("{:g}", number->front());
  std::string text = "0x";
  for (int64_t i = 0; i < size_of(type); ++i)
    text += fmt::format("{:02x}", static_cast<int>(element[i]));
  return text;
}

} // namespace shardwire
