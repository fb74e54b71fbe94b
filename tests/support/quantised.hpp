#pragma once

#include <random>

#include "shardwire/tensor/core/slabs.hpp"
#include "shardwire/tensor/kernels/convert.hpp"
#include "shardwire/tensor/plan/quantised_offer.hpp"
#include "support/expect.hpp"
#include "support/tensors.hpp"

namespace shardwire::test {

/// Weights of very different sizes, with a row of zeros and a negative zero.
inline view random_weights(dtype type, const dims& shape, uint64_t seed) {
  auto wide = must(view::allocate(dtype::f32, shape));
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  for (int64_t i = shape.back(); i < wide.geometry.elements(); ++i)
    wide.data<float>()[i] = std::ldexp(normal(random), static_cast<int>(random() % 12) - 10);
  wide.data<float>()[0] = -0.0F;
  auto made = must(view::allocate(type, shape));
  must(convert(wide, made));
  return made;
}

/// The codes, the blocks' scales and the matrices' scales of a whole tensor, one element at a time.
/// `shared_amax` is that of the tensors that share its matrices' scales.
inline std::array<view, 3> quantised_slowly(const view& tensor, quant_format format,
                                            uint32_t shared_amax = 0) {
  const auto& shape = tensor.geometry.shape;
  auto wide = must(view::allocate(dtype::f32, shape));
  must(convert(tensor, wide));
  quantised_box all{format, shape, box::whole(shape)};
  auto grid = all.blocks().shape;
  auto [rows, columns] = std::pair{shape[shape.size() - 2], shape.back()};
  auto matrix_of = [&, size = rows * columns](int64_t i) { return i / size; };
  auto block_of = [&, rows = rows, columns = columns](int64_t i) {
    return (matrix_of(i) * grid[grid.size() - 2] + i / columns % rows / all.block_rows()) *
               grid.back() +
           i % columns / all.block_columns();
  };
  std::vector<uint32_t> of_blocks(element_count(grid));
  std::vector<uint32_t> of_matrices(all.matrices().elements(), shared_amax);
  for (int64_t i = 0; i < wide.geometry.elements(); ++i)
    for (auto* largest : {&of_blocks[block_of(i)], &of_matrices[matrix_of(i)]})
      *largest = std::max(*largest, wide.data<uint32_t>()[i] & f32_magnitude);
  std::array<view, 3> stored;
  for (size_t i = 0; const auto& form : stored_forms(all))
    stored[i++] = form ? must(view::allocate(form->memory.type, form->global_shape)) : view{};
  for (int64_t i = 0; i < wide.geometry.elements(); ++i) {
    auto of_matrix = of_matrices[matrix_of(i)];
    auto scale = scale_of(format, stored[1].owner ? of_blocks[block_of(i)] : of_matrix,
                          global_scale_of(of_matrix));
    auto code = code_of(format, wide.data<float>()[i], scale.factor);
    stored[0].data<uint8_t>()[has_fp4_codes(format) ? i / 2 : i] |=
        has_fp4_codes(format) ? code << i % 2 * 4 : code;
    if (auto size = size_of(traits_of(format).scale_type); stored[1].owner)
      std::memcpy(stored[1].data() + block_of(i) * size, &scale.stored, size);
    if (stored[2].owner)
      stored[2].data<uint32_t>()[matrix_of(i)] = matrix_scale_of(format, of_matrix);
  }
  return stored;
}

} // namespace shardwire::test
