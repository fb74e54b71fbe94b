#pragma once

// What one thread of the quantising kernel does. Host code compiles it too, as it does kernels.hpp.

#include "shardwire/tensor/kernels/quantise_terms.hpp"
#include "shardwire/transport/cuda/kernels.hpp"

namespace shardwire::cuda {

/// One step for one box. A unit is up to `strip` columns of one row, which lie in one block.
struct quantise_arguments {
  static constexpr int64_t strip = 16;

  enum class step : int32_t { clear, measure, encode };

  step what = step::clear;
  number_format from = number_format::f32;
  quant_format format{};
  bool has_block_scales = false;
  bool has_matrix_scales = false;
  int32_t scale_size = 0;
  uint64_t source = 0;
  int64_t row_stride = 0; ///< These two are in bytes.
  int64_t column_stride = 0;
  int64_t depth = 0;
  copy_loop matrix_loops[deepest_nest];
  int64_t matrices = 0;
  int64_t first_row = 0;
  int64_t rows = 0;
  int64_t first_column = 0;
  int64_t columns = 0;
  int64_t block_rows = 0;
  int64_t block_columns = 0;
  int64_t grid_rows = 0; ///< The blocks that one matrix of the box touches.
  int64_t grid_columns = 0;
  /// Words of 32 bits: a flag for a value that is not finite, the largest magnitude of each matrix,
  /// the borrowed element of each row, and the largest magnitude of each block.
  uint64_t scratch = 0;
  uint64_t codes = 0;
  uint64_t block_scales = 0;
  uint64_t matrix_scales = 0;

  static constexpr int64_t matrix_words() { return 1; }
  constexpr int64_t column_words() const { return matrix_words() + matrices; }
  constexpr int64_t block_words() const { return column_words() + matrices * rows; }
  constexpr int64_t scratch_words() const {
    return block_words() + matrices * grid_rows * grid_columns;
  }
  constexpr int64_t units_in_row() const {
    return (first_column + columns - 1) / strip - first_column / strip + 1;
  }
  constexpr int64_t units() const {
    return what == step::clear ? scratch_words() : matrices * rows * units_in_row();
  }
  constexpr int64_t code_columns() const {
    return has_fp4_codes(format) ? (first_column + columns + 1) / 2 - (first_column + 1) / 2
                                 : columns;
  }
};

/// A range of the units of one of the table's boxes.
struct quantise_task {
  int64_t box = 0;
  int64_t begin = 0;
  int64_t end = 0;
};

struct quantise_table {
  static constexpr int most_boxes = 1024;
  static constexpr int most_tasks = 16384;

  quantise_arguments boxes[most_boxes];
  quantise_task tasks[most_tasks];
};

static_assert(sizeof(quantise_arguments) == 920, "The host and the GPU must lay it out alike.");

SHARDWIRE_ON_DEVICE inline void raise_word(uint32_t& word, uint32_t value) {
  if (value <= word) // Most threads end here, and so do not queue up for one word.
    return;
#ifdef __CUDACC__
  atomicMax(&word, value);
#else
  word = value;
#endif
}

/// Where one unit lies. Rows count in the box, and columns in the whole matrix.
struct quantise_unit {
  SHARDWIRE_ON_DEVICE quantise_unit(const quantise_arguments& job, int64_t number)
      : line(number / job.units_in_row()), matrix(line / job.rows), row(line % job.rows) {
    auto start = (job.first_column / job.strip + number % job.units_in_row()) * job.strip;
    auto last = job.first_column + job.columns;
    begin = start > job.first_column ? start : job.first_column;
    end = start + job.strip < last ? start + job.strip : last;
    auto block_row = (job.first_row + row) / job.block_rows - job.first_row / job.block_rows;
    block = (matrix * job.grid_rows + block_row) * job.grid_columns + begin / job.block_columns -
            job.first_column / job.block_columns;
    source = job.source + locate_run(job.matrix_loops, job.depth, matrix).source +
             row * job.row_stride - job.first_column * job.column_stride;
  }

  SHARDWIRE_ON_DEVICE uint32_t load(const quantise_arguments& job, int64_t column) const {
    return load_as_f32(job.from, source + column * job.column_stride);
  }

  int64_t line; ///< Its row among those of all matrices.
  int64_t matrix;
  int64_t row;
  int64_t begin = 0;
  int64_t end = 0;
  int64_t block = 0;
  uint64_t source = 0; ///< Where column 0 of its row would be.
};

SHARDWIRE_ON_DEVICE inline void measure_unit(const quantise_arguments& job,
                                             const quantise_unit& unit) {
  auto* words = &at<uint32_t>(job.scratch);
  uint32_t largest = 0;
  for (auto column = unit.begin; column < unit.end; ++column)
    if (auto magnitude = unit.load(job, column) & f32_magnitude; magnitude > largest)
      largest = magnitude;
  if (job.has_matrix_scales)
    raise_word(words[job.matrix_words() + unit.matrix], largest);
  if (job.has_block_scales)
    raise_word(words[job.block_words() + unit.block], largest);
}

SHARDWIRE_ON_DEVICE inline void encode_unit(const quantise_arguments& job,
                                            const quantise_unit& unit) {
  auto* words = &at<uint32_t>(job.scratch);
  auto of_matrix = words[job.matrix_words() + unit.matrix];
  auto amax = job.has_block_scales ? words[job.block_words() + unit.block] : of_matrix;
  if (amax >= f32_infinity || of_matrix >= f32_infinity)
    words[0] = 1;
  auto scale = scale_of(job.format, amax, global_scale_of(of_matrix));
  bool starts_row = unit.begin == job.first_column;
  if (job.has_matrix_scales && unit.row == 0 && starts_row)
    at<uint32_t>(job.matrix_scales + 4 * unit.matrix) = matrix_scale_of(job.format, of_matrix);
  if (job.has_block_scales && (unit.row == 0 || (job.first_row + unit.row) % job.block_rows == 0) &&
      (starts_row || unit.begin % job.block_columns == 0)) {
    if (job.scale_size == 1)
      at<uint8_t>(job.block_scales + unit.block) = scale.stored;
    else
      at<uint32_t>(job.block_scales + 4 * unit.block) = scale.stored;
  }
  auto code_at = [&](int64_t column) {
    auto bits = column < unit.end ? unit.load(job, column) : words[job.column_words() + unit.line];
    return code_of(job.format, f32_of(bits), scale.factor);
  };
  auto codes = job.codes + unit.line * job.code_columns();
  if (has_fp4_codes(job.format)) {
    for (auto pair = (unit.begin + 1) / 2; 2 * pair < unit.end; ++pair)
      at<uint8_t>(codes + pair - (job.first_column + 1) / 2) =
          code_at(2 * pair) | code_at(2 * pair + 1) << 4;
  } else {
    for (auto column = unit.begin; column < unit.end; ++column)
      at<uint8_t>(codes + column - job.first_column) = code_at(column);
  }
}

/// The share of one of a block's `threads` threads.
SHARDWIRE_ON_DEVICE inline void quantise_units(const quantise_arguments& job,
                                               const quantise_task& task, int64_t thread,
                                               int64_t threads) {
  for (auto number = task.begin + thread; number < task.end; number += threads)
    switch (job.what) {
      case quantise_arguments::step::clear: at<uint32_t>(job.scratch + 4 * number) = 0; break;
      case quantise_arguments::step::measure: measure_unit(job, {job, number}); break;
      case quantise_arguments::step::encode: encode_unit(job, {job, number}); break;
    }
}

} // namespace shardwire::cuda
