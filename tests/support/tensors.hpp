#pragma once

// Naive per-element tensor helpers, which share nothing with the copy kernels.

#include <cstring>
#include <random>
#include <string>
#include <vector>

#include "shardwire/tensor/core/view.hpp"
#include "support/expect.hpp"

namespace shardwire::test {

/// Copies all of a dense tensor `of` to or from its GPU. Set by cuda/gpu_memory.cpp.
inline void (*copy_with_gpu)(void* to, const void* from, const view& of) = nullptr;

inline bool is_on_gpu(const view& tensor) {
  return tensor.device.kind != device_kind::cpu && tensor.geometry.elements() > 0;
}

/// The offset of every element, in elements and in row-major order.
inline std::vector<int64_t> element_offsets(const geometry& layout) {
  std::vector<int64_t> offsets;
  for (int64_t flat = 0; flat < layout.elements(); ++flat) {
    auto offset = layout.offset;
    auto rest = flat;
    for (size_t i = layout.shape.size(); i-- > 0; rest /= layout.shape[i])
      offset += rest % layout.shape[i] * layout.strides[i];
    offsets.push_back(offset);
  }
  return offsets;
}

/// The bytes of every element, in row-major order.
inline std::string elements_of(const view& tensor) {
  std::string bytes;
  auto size = size_of(tensor.geometry.type);
  for (auto offset : element_offsets(tensor.geometry))
    bytes.append(reinterpret_cast<const char*>(tensor.base) + offset * size, size);
  return bytes;
}

/// The bytes of a dense tensor.
inline std::string bytes_of(const view& tensor) {
  if (!is_on_gpu(tensor))
    return {tensor.data<char>(), static_cast<size_t>(tensor.geometry.bytes())};
  std::string bytes(tensor.geometry.bytes(), '\0');
  copy_with_gpu(bytes.data(), tensor.data(), tensor);
  return bytes;
}

/// Fills a dense tensor with bytes that depend on the seed and the position.
inline view filled(view tensor, uint64_t seed) {
  std::vector<uint8_t> on_host(is_on_gpu(tensor) ? tensor.geometry.bytes() : 0);
  auto* bytes = on_host.empty() ? tensor.data<uint8_t>() : on_host.data();
  auto state = seed * 0x9E3779B97F4A7C15 + 1;
  for (int64_t i = 0, size = tensor.geometry.bytes(); i < size; i += 8) {
    state = state * 6364136223846793005 + 1442695040888963407;
    auto word = state ^ (state >> 32);
    std::memcpy(bytes + i, &word, size - i < 8 ? size - i : 8);
  }
  if (!on_host.empty())
    copy_with_gpu(tensor.data(), bytes, tensor);
  return tensor;
}

/// A random slice of `whole` in the given shape, with gaps and reversed dimensions.
inline geometry random_slice(std::mt19937_64& random, geometry whole, const dims& shape) {
  for (size_t i = 0; i < shape.size(); ++i) {
    int64_t step = shape[i] * 2 <= whole.shape[i] && pick(random, 0, 3) == 0 ? 2 : 1;
    auto span = shape[i] == 0 ? 0 : (shape[i] - 1) * step + 1;
    auto start = pick(random, 0, whole.shape[i] - span);
    whole = must(pick(random, 0, 5) == 0 ? whole.slice(i, start + span - 1, start - 1, -step)
                                         : whole.slice(i, start, start + span, step));
  }
  return whole;
}

} // namespace shardwire::test
