#pragma once

// Random parts of tensors, and their digests one element at a time.

#include "shardwire/tensor/kernels/cast.hpp"
#include "shardwire/tensor/kernels/convert.hpp"
#include "shardwire/tensor/kernels/digest.hpp"
#include "shardwire/tensor/kernels/digest_terms.hpp"
#include "support/tensors.hpp"

namespace shardwire::test {

/// The term of each element of a part in host memory, in row-major order.
inline std::vector<digest> terms_of(const digest_part& part) {
  const auto& shape = part.memory.geometry.shape;
  auto cast = must(view::allocate(part.type, shape));
  convert_unchecked(part.memory, cast); // Random bits overflow, and have digests all the same.
  auto size = size_of(part.type);
  std::vector<digest> terms;
  for (auto position : element_offsets({dtype::u8, shape, part.steps, part.first})) {
    uint64_t bits = 0;
    std::memcpy(&bits, cast.data() + terms.size() * size, size);
    terms.push_back(digest_term(size, position, bits));
  }
  return terms;
}

inline digest plain_digest(const digest_part& part, uint64_t seed = 0) {
  auto terms = terms_of(part);
  auto grid = sample_grid::of(part.samples, std::ssize(terms), size_of(part.type));
  digest sum = 0;
  auto add = [&](int64_t begin, int64_t count) {
    for (auto i = begin; i < std::min(begin + count, grid.elements); ++i)
      sum += terms[i];
  };
  if (grid.samples == 0)
    add(0, grid.elements);
  for (int64_t sample = 0; sample < grid.samples; ++sample)
    add(grid.start(sample, seed), grid.run);
  return sum;
}

/// A dtype, and in half of the cases another that it can be cast to.
inline std::pair<dtype, dtype> random_cast(std::mt19937_64& random) {
  constexpr std::array floats{dtype::f16, dtype::bf16, dtype::f32, dtype::f64};
  if (pick(random, 0, 1) == 0)
    return {floats[pick(random, 0, 3)], floats[pick(random, 0, 3)]};
  auto any = all_dtypes()[pick(random, 0, std::ssize(all_dtypes()) - 1)].type;
  return {any, any};
}

/// A geometry in that shape, perhaps transposed, with gaps or reversed. It lies within the first
/// `room_for(shape)` elements.
inline geometry random_geometry(std::mt19937_64& random, dtype type, const dims& shape) {
  if (shape.empty() || pick(random, 0, 3) == 0)
    return geometry::dense(type, shape);
  auto larger = shape;
  for (auto& size : larger)
    size *= pick(random, 1, 2);
  auto first = pick(random, 0, std::ssize(shape) - 1);
  auto second = pick(random, 0, std::ssize(shape) - 1);
  std::swap(larger[first], larger[second]);
  return random_slice(random, must(geometry::dense(type, larger).transpose(first, second)), shape);
}

inline int64_t room_for(const dims& shape) {
  return element_count(shape) << shape.size();
}

/// Of up to four dimensions and some thousand elements. Half have rows of whole vectors.
inline dims random_shape(std::mt19937_64& random) {
  constexpr std::array<int64_t, 5> longest{0, 9000, 150, 24, 9};
  dims shape(pick(random, 0, 4));
  for (auto& size : shape)
    size = pick(random, 0, 40) == 0 ? 0 : pick(random, 1, longest[shape.size()]);
  if (!shape.empty() && pick(random, 0, 1) == 0)
    shape.back() = (shape.back() + 15) / 16 * 16;
  return shape;
}

/// A part of a larger tensor, whose positions may pass 2^32. `pool` holds 2 MiB of any bytes.
inline digest_part random_part(std::mt19937_64& random, const view& pool) {
  auto [from, to] = random_cast(random);
  auto shape = random_shape(random);
  auto whole = shape;
  dims offset(shape.size());
  auto step = pick(random, 0, 1) == 0 ? 1 : 16;
  for (size_t i = shape.size(); i-- > 0;) {
    // Far beyond 2^32 elements, and yet a tensor whose positions can be counted.
    auto farthest = (int64_t{1} << 52) / std::max<int64_t>(element_count(whole), 1);
    offset[i] = step * pick(random, 0, 1) *
                pick(random, 0, i == 0 ? std::min(int64_t{1} << 33, farthest) : 70);
    whole[i] += offset[i] + step * pick(random, 0, 1);
  }
  auto memory = pool.with(random_geometry(random, from, shape));
  memory.base += pick(random, 0, 1) * pick(random, 0, 9) * (is_castable(from) ? size_of(from) : 1);
  auto part = digest_part::of(memory, whole, offset);
  part.type = to;
  part.samples = pick(random, 0, 2) == 0 ? pick(random, 1, 40) : 0;
  if (!shape.empty() && pick(random, 0, 7) == 0) { // As for a strided or a transposed shard.
    part.steps.back() *= pick(random, 0, 1) == 0 ? 3 : -1;
    part.first += shape.back();
    std::swap(part.steps.front(), part.steps.back());
  }
  return part;
}

} // namespace shardwire::test
