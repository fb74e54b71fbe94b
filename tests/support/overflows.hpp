#pragma once

// Tensors whose casts overflow, and tensors whose casts do not.

#include <array>
#include <cmath>
#include <limits>

#include "shardwire/tensor/kernels/convert.hpp"
#include "support/tensors.hpp"

namespace shardwire::test {

struct narrowing {
  dtype from;
  dtype to;
  double too_large; ///< The smallest value that becomes infinite.
  double largest;   ///< The value before it in `from`.
};

/// An F64 is rounded to F32 first, which lowers its limits.
inline constexpr std::array narrowings{
    narrowing{dtype::f32, dtype::f16, 65520, 65520 - 0x1p-8},
    narrowing{dtype::bf16, dtype::f16, 65536, 65280},
    narrowing{dtype::f64, dtype::f16, 65520 - 0x1p-9, 65520 - 0x1p-9 - 0x1p-37},
    narrowing{dtype::f32, dtype::bf16, 0x1p128 - 0x1p119, 0x1p128 - 0x1p119 - 0x1p104},
    narrowing{dtype::f64, dtype::bf16, 0x1p128 - 0x1p119 - 0x1p103,
              0x1p128 - 0x1p119 - 0x1p103 - 0x1p75},
    narrowing{dtype::f64, dtype::f32, 0x1p128 - 0x1p103, 0x1p128 - 0x1p103 - 0x1p75}};

/// Fills a dense tensor with ones after two infinities and a NaN, and puts `value` at `position`,
/// which counts from the end if it is negative.
inline view holding(view tensor, double value, int64_t position = -2) {
  std::vector<double> values(tensor.geometry.elements(), 1);
  using limits = std::numeric_limits<double>;
  std::ranges::copy(std::array{limits::infinity(), -limits::infinity(), limits::quiet_NaN()},
                    values.begin());
  values[position < 0 ? std::ssize(values) + position : position] = value;
  const auto& shape = tensor.geometry.shape;
  auto on_host = is_on_gpu(tensor) ? must(view::allocate(tensor.geometry.type, shape)) : tensor;
  must(convert(view::dense(values.data(), dtype::f64, shape, nullptr), on_host));
  if (is_on_gpu(tensor))
    copy_with_gpu(tensor.data(), on_host.data(), tensor);
  return tensor;
}

/// Whether `result` refuses that value of that tensor.
template <class T>
::testing::AssertionResult overflows(const expected<T>& result, const std::string& tensor,
                                     double value, dtype to) {
  auto words = " would become infinite as " + std::string{to_string(to)} + "; choose";
  if (auto refused = fails_with(result, errc::invalid_argument, words); !refused)
    return refused;
  const auto& failure = result.error();
  if (failure.tensor != tensor || std::stod(failure.cause.substr(std::size("its value"))) != value)
    return ::testing::AssertionFailure() << to_string(failure);
  return ::testing::AssertionSuccess();
}

/// As `filled`, but the values that would overflow as `to` are made small.
inline view filled_to_fit(view tensor, uint64_t seed, dtype to) {
  auto from = tensor.geometry.type;
  auto own = filled(must(view::allocate(from, tensor.geometry.shape)), seed);
  auto limit = std::ranges::find_if(
      narrowings, [&](const narrowing& one) { return one.from == from && one.to == to; });
  if (limit != narrowings.end()) {
    auto wide = must(view::allocate(dtype::f64, tensor.geometry.shape));
    must(convert(own, wide));
    for (int64_t i = 0; i < own.geometry.elements(); ++i)
      if (auto size = std::abs(wide.data<double>()[i]);
          std::isfinite(size) && size > limit->largest)
        own.data<uint8_t>()[(i + 1) * size_of(from) - 1] &= 0xBF; // The exponent's highest bit.
  }
  if (is_on_gpu(tensor))
    copy_with_gpu(tensor.data(), own.data(), tensor);
  else
    std::memcpy(tensor.data(), own.data(), own.geometry.bytes());
  return tensor;
}

} // namespace shardwire::test
