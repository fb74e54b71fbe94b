#include "shardwire/cli/reshard/reference_cast.hpp"

#include <bit>
#include <cmath>
#include <cstring>

#include "shardwire/tensor/kernels/rounding.hpp"

namespace shardwire {
namespace {

struct row {
  const std::byte* from = nullptr;
  int64_t from_step = 0;
  std::byte* to = nullptr;
  int64_t to_step = 0;
  int64_t length = 0;
};

using row_function = std::optional<double> (*)(row);

template <class T>
T load(const std::byte* at) {
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

template <class T>
void store(std::byte* at, T value) {
  std::memcpy(at, &value, sizeof value);
}

/// As in PyTorch, every conversion goes through F32.
template <dtype Type>
uint32_t load_as_f32(const std::byte* at) {
  if constexpr (Type == dtype::f16)
    return f16_to_f32(load<uint16_t>(at));
  else if constexpr (Type == dtype::bf16)
    return bf16_to_f32(load<uint16_t>(at));
  else if constexpr (Type == dtype::f64)
    return std::bit_cast<uint32_t>(static_cast<float>(load<double>(at)));
  else
    return load<uint32_t>(at);
}

/// Returns whether what it stored is infinite.
template <dtype Type>
bool store_from_f32(std::byte* at, uint32_t bits) {
  if constexpr (Type == dtype::f16) {
    store(at, f32_to_f16(bits));
    return (load<uint16_t>(at) & 0x7FFFU) == f16_infinity;
  } else if constexpr (Type == dtype::bf16) {
    store(at, f32_to_bf16(bits));
    bits = load_as_f32<Type>(at);
  } else if constexpr (Type == dtype::f64) {
    store<double>(at, std::bit_cast<float>(bits));
  } else {
    store(at, bits);
  }
  return (bits & f32_magnitude) == f32_infinity;
}

template <dtype From, dtype To>
std::optional<double> convert_row(row one) {
  for (int64_t i = 0; i < one.length; ++i) {
    const auto* from = one.from + i * one.from_step;
    auto bits = load_as_f32<From>(from);
    if (!store_from_f32<To>(one.to + i * one.to_step, bits))
      continue;
    double value = From == dtype::f64 ? load<double>(from) : std::bit_cast<float>(bits);
    if (std::isfinite(value))
      return value;
  }
  return std::nullopt;
}

template <int64_t Size>
std::optional<double> copy_row(row one) {
  if (one.from_step == Size && one.to_step == Size)
    std::memcpy(one.to, one.from, one.length * Size);
  else
    for (int64_t i = 0; i < one.length; ++i)
      std::memcpy(one.to + i * one.to_step, one.from + i * one.from_step, Size);
  return std::nullopt;
}

template <dtype From>
row_function converter_to(dtype to) {
  switch (to) {
    case dtype::f16: return convert_row<From, dtype::f16>;
    case dtype::bf16: return convert_row<From, dtype::bf16>;
    case dtype::f64: return convert_row<From, dtype::f64>;
    default: return convert_row<From, dtype::f32>;
  }
}

row_function row_function_for(dtype from, dtype to) {
  if (from == to)
    switch (size_of(from)) {
      case 1: return copy_row<1>;
      case 2: return copy_row<2>;
      case 3: return copy_row<3>;
      case 4: return copy_row<4>;
      default: return copy_row<8>;
    }
  switch (from) {
    case dtype::f16: return converter_to<dtype::f16>(to);
    case dtype::bf16: return converter_to<dtype::bf16>(to);
    case dtype::f64: return converter_to<dtype::f64>(to);
    default: return converter_to<dtype::f32>(to);
  }
}

struct nested_loops {
  const dims& shape;
  const dims& from_steps;
  const dims& to_steps;
  row_function on_row;

  std::optional<double> run(size_t dim, const std::byte* from, std::byte* to) const {
    if (dim + 1 == shape.size())
      return on_row({from, from_steps[dim], to, to_steps[dim], shape[dim]});
    for (int64_t i = 0; i < shape[dim]; ++i)
      if (auto overflow = run(dim + 1, from + i * from_steps[dim], to + i * to_steps[dim]))
        return overflow;
    return std::nullopt;
  }
};

} // namespace

std::optional<double> reference_cast(dims shape, strided_elements from, strided_elements to) {
  if (shape.empty())
    shape = from.steps = to.steps = {1};
  // The innermost loop writes neighbouring elements, so that a transpose misses the cache less.
  for (size_t i = 0; i < shape.size(); ++i)
    if (shape[i] > 1 && (shape.back() == 1 || to.steps[i] < to.steps.back()))
      for (auto* values : {&shape, &from.steps, &to.steps})
        std::swap((*values)[i], values->back());
  return nested_loops{shape, from.steps, to.steps, row_function_for(from.type, to.type)}.run(
      0, from.first, to.first);
}

} // namespace shardwire
