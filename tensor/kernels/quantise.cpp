#include "shardwire/tensor/kernels/quantise.hpp"

#include <atomic>
#include <cstring>

#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/core/slabs.hpp"
#include "shardwire/tensor/kernels/convert.hpp"
#include "shardwire/tensor/kernels/quantise_kernels.hpp"

namespace shardwire {

namespace {

/// The cells of a shared area that lie in one matrix.
template <class Value>
struct matrix_area {
  shared_area::kind what{};
  int64_t first_row = 0;
  int64_t rows = 1;
  int64_t first_column = 0;
  int64_t columns = 1;
  Value* values = nullptr;

  bool has_row(int64_t row) const { return row >= first_row && row < first_row + rows; }
  Value& at(int64_t row, int64_t column) const {
    return values[(row - first_row) * columns + column - first_column];
  }
};

/// Every area spans all of the box's matrices.
template <class Value>
std::vector<matrix_area<Value>> areas_in(int64_t matrix, const std::vector<shared_area>& areas,
                                         Value* values) {
  std::vector<matrix_area<Value>> found;
  for (const auto& [what, cells] : areas) {
    auto& one = found.emplace_back(matrix_area<Value>{what});
    if (auto last = cells.shape.size() - 1; what != shared_area::kind::matrices)
      one = {what, cells.offset[last - 1], cells.shape[last - 1], cells.offset[last],
             cells.shape[last]};
    one.values = values + matrix * one.rows * one.columns;
    values += cells.elements();
  }
  return found;
}

/// Gives one matrix of a box as strips. Indices count in the whole matrix.
class strip_reader {
public:
  strip_reader(const quantise_source& from, int64_t matrix) : memory_(from.memory) {
    const auto& region = from.place.region;
    auto last = region.shape.size() - 1;
    auto& layout = memory_.geometry;
    auto index = index_at({region.shape.begin(), region.shape.end() - 2}, matrix);
    for (size_t i = 0; i < index.size(); ++i)
      layout.offset += index[i] * layout.strides[i];
    layout.shape.erase(layout.shape.begin(), layout.shape.end() - 2);
    layout.strides.erase(layout.strides.begin(), layout.strides.end() - 2);
    first_row = region.offset[last - 1];
    begin = region.offset[last];
    end = begin + region.shape[last];
    size_ = size_of(layout.type);
    data_ = memory_.data();
    is_plain_ = (layout.type == dtype::f32 || layout.type == dtype::bf16) && layout.strides[1] == 1;
  }

  /// Elements outside the box are 0. Unless the memory can be used as it is, they are a copy.
  strip read(int64_t row, int64_t rows, int64_t column, int64_t blocks, int64_t block_columns) {
    auto columns = blocks * block_columns;
    if (is_plain_ && column >= begin && column + columns <= end)
      return {data_ + (row - first_row) * row_bytes() + (column - begin) * size_,
              size_ == 2,
              row_bytes(),
              rows,
              blocks,
              block_columns};
    copy.assign(rows * columns, 0);
    auto from = std::max(column, begin);
    dims shape{rows, std::min(column + columns, end) - from};
    auto* bytes = reinterpret_cast<std::byte*>(copy.data());
    convert_unchecked(*memory_.block({row - first_row, from - begin}, shape),
                      {bytes, {dtype::f32, shape, {columns, 1}, from - column}});
    return {bytes, false, columns * 4, rows, blocks, block_columns};
  }

  /// The largest magnitude in some columns of one row.
  uint32_t largest_in_row(int64_t row, int64_t from, int64_t to) {
    uint32_t largest = 0;
    while (from < to) {
      auto columns = whole_steps(to - from);
      find_block_maxima(read(row, 1, from, 1, columns), maxima);
      largest = std::max(largest, maxima[0]);
      from += columns;
    }
    return largest;
  }

  /// The width of the next strip of a row. Only its last few elements need a copy.
  static int64_t whole_steps(int64_t columns) {
    return std::clamp(columns / strip_step * strip_step, strip_step, strip_columns);
  }

  /// How many blocks the next strip takes, so that only one that the box cuts needs a copy.
  int64_t blocks_from(int64_t column, int64_t block_columns) const {
    return column < begin ? 1
                          : std::clamp<int64_t>((end - column) / block_columns, 1,
                                                strip_columns / block_columns);
  }

  int64_t row_bytes() const { return memory_.geometry.strides[0] * size_; }

  int64_t first_row = 0;
  int64_t begin = 0; ///< The box's columns.
  int64_t end = 0;
  std::vector<uint32_t> copy;
  strip_array<uint32_t> maxima{};

private:
  view memory_;
  const std::byte* data_ = nullptr;
  int64_t size_ = 0;
  bool is_plain_ = false;
};

void raise_to(uint32_t& cell, uint32_t value) {
  std::atomic_ref shared{cell};
  for (auto seen = shared.load(); seen < value && !shared.compare_exchange_weak(seen, value);) {
  }
}

/// Calls `work(row, rows)` for each run of the range's rows that share their blocks.
template <class Work>
void for_each_band(row_range range, int64_t block_rows, const Work& work) {
  for (auto row = range.begin; row < range.end;) {
    auto next = std::min((row / block_rows + 1) * block_rows, range.end);
    work(row, next - row);
    row = next;
  }
}

void measure_blocks(strip_reader& in, const quant_traits& format, int64_t row, int64_t rows,
                    const matrix_area<uint32_t>& area) {
  auto block_row = row / format.block_rows;
  auto width = format.block_columns;
  if (!area.has_row(block_row))
    return;
  if (width == 0) {
    area.at(block_row, 0) = in.largest_in_row(row, in.begin, in.end);
    return;
  }
  for (auto block = area.first_column, last = block + area.columns; block < last;) {
    auto blocks = std::min(in.blocks_from(block * width, width), last - block);
    find_block_maxima(in.read(row, rows, block * width, blocks, width), in.maxima);
    std::copy_n(in.maxima.begin(), blocks, &area.at(block_row, block));
    block += blocks;
  }
}

/// Quantises rows of one matrix of a box.
class row_quantiser {
public:
  row_quantiser(const quantise_job& job, int64_t matrix)
      : job_(job),
        format_(traits_of(job.from.place.format)),
        in_(job.from, matrix),
        areas_(areas_in(matrix, job.from.place.needed(), job.shared.data())),
        per_byte_(has_fp4_codes(format_.format) ? 2 : 1),
        codes_(output_of(job.codes, job.from.place.codes(), format_.code_type, matrix)),
        scales_(output_of(job.block_scales, job.from.place.blocks(), format_.scale_type, matrix)) {
    if (!format_.matrix_suffix.empty())
      largest = matrix_amax_ = *areas_.front().values;
    global_scale_ = global_scale_of(matrix_amax_);
  }

  void write_matrix_scale(int64_t matrix) const {
    if (!format_.matrix_suffix.empty())
      job_.matrix_scales.data<uint32_t>()[matrix] = matrix_scale_of(format_.format, matrix_amax_);
  }

  void quantise_band(int64_t row, int64_t rows) {
    auto width = format_.block_columns;
    if (width == 0)
      return quantise_row(row);
    for (auto block = in_.begin / width; block * width < in_.end;) {
      auto blocks = in_.blocks_from(block * width, width);
      auto from = in_.read(row, rows, block * width, blocks, width);
      if (auto place = in_.end - block * width; has_borrowed_column() && place < blocks * width)
        in_.copy[place] = areas_.back().at(row, in_.end);
      find_block_maxima(from, in_.maxima);
      find_scales(row / format_.block_rows, block, blocks);
      encode(from, row, block * width);
      block += blocks;
    }
  }

  uint32_t largest = 0; ///< Of all the magnitudes so far.

private:
  struct output {
    std::byte* data = nullptr;
    int64_t first_row = 0;
    int64_t first_column = 0;
    int64_t columns = 0;
    int64_t size = 0;

    std::byte* at(int64_t row, int64_t column) const {
      return data + ((row - first_row) * columns + column - first_column) * size;
    }
  };

  static output output_of(const view& memory, const box& cells, dtype type, int64_t matrix) {
    auto last = cells.shape.size() - 1;
    auto skipped = matrix * cells.shape[last - 1] * cells.shape[last] * size_of(type);
    return {memory.base != nullptr ? memory.data() + skipped : nullptr, cells.offset[last - 1],
            cells.offset[last], cells.shape[last], size_of(type)};
  }

  bool has_borrowed_column() const { return per_byte_ == 2 && in_.end % 2 != 0; }

  void quantise_row(int64_t row) {
    in_.maxima[0] =
        format_.block_suffix.empty() ? matrix_amax_ : in_.largest_in_row(row, in_.begin, in_.end);
    find_scales(row, 0, 1);
    for (auto column = in_.begin; column < in_.end;) {
      auto columns = strip_reader::whole_steps(in_.end - column);
      encode(in_.read(row, 1, column, 1, columns), row, column);
      column += columns;
    }
  }

  void find_scales(int64_t block_row, int64_t first, int64_t blocks) {
    for (const auto& area : areas_)
      if (area.what == shared_area::kind::blocks && area.has_row(block_row))
        for (auto block = std::max(first, area.first_column);
             block < std::min(first + blocks, area.first_column + area.columns); ++block)
          in_.maxima[block - first] = area.at(block_row, block);
    largest = std::max(largest, find_block_scales(format_.format, in_.maxima, blocks, global_scale_,
                                                  stored_, factors_));
    if (format_.block_suffix.empty())
      return;
    if (auto* out = scales_.at(block_row, first); scales_.size == 1)
      std::copy_n(stored_.begin(), blocks, reinterpret_cast<uint8_t*>(out));
    else
      std::memcpy(out, stored_.data(), blocks * sizeof(uint32_t));
  }

  void encode(const strip& from, int64_t row, int64_t column) {
    auto ahead = std::max<int64_t>(from.rows, 2) * in_.row_bytes();
    auto first = column / per_byte_;
    auto bytes = from.blocks * from.block_columns / per_byte_;
    auto begin = std::max(first, codes_.first_column);
    auto end = std::min(first + bytes, codes_.first_column + codes_.columns);
    if (end - begin == bytes)
      return encode_strip(format_.format, from, factors_.data(), codes_.at(row, first),
                          codes_.columns, ahead);
    spare_codes_.resize(from.rows * bytes);
    encode_strip(format_.format, from, factors_.data(), spare_codes_.data(), bytes, 0);
    for (int64_t i = 0; i < from.rows && begin < end; ++i)
      std::memcpy(codes_.at(row + i, begin), &spare_codes_[i * bytes + begin - first], end - begin);
  }

  const quantise_job& job_;
  const quant_traits& format_;
  strip_reader in_;
  std::vector<matrix_area<const uint32_t>> areas_;
  int64_t per_byte_;
  output codes_;
  output scales_;
  uint32_t matrix_amax_ = 0;
  float global_scale_ = 1;
  strip_array<uint32_t> stored_{};
  strip_array<float> factors_{};
  std::vector<std::byte> spare_codes_; ///< For a strip that reaches beyond the box.
};

} // namespace

std::vector<row_range> row_ranges_of(const quantised_box& place) {
  constexpr int64_t elements_each = 1 << 20;
  const auto& [offset, shape] = place.region;
  auto rows = shape.size() - 2;
  auto step =
      std::max<int64_t>(elements_each / shape.back() / place.block_rows(), 1) * place.block_rows();
  std::vector<row_range> ranges;
  for (int64_t matrix = 0, count = place.matrices().elements(); matrix < count; ++matrix)
    for_each_band({matrix, offset[rows], offset[rows] + shape[rows]}, step,
                  [&](int64_t row, int64_t length) {
                    ranges.push_back({matrix, row, row + length});
                  });
  return ranges;
}

void measure_rows(const quantise_source& from, row_range rows, std::span<uint32_t> values) {
  const auto& format = traits_of(from.place.format);
  strip_reader in{from, rows.matrix};
  for (const auto& area : areas_in(rows.matrix, from.place.measured(), values.data())) {
    uint32_t largest = 0;
    for_each_band(rows, format.block_rows, [&](int64_t row, int64_t count) {
      if (area.what == shared_area::kind::blocks) {
        measure_blocks(in, format, row, count, area);
      } else if (area.what == shared_area::kind::matrices) {
        largest = std::max(largest, in.largest_in_row(row, in.begin, in.end));
      } else {
        in.read(row, 1, in.begin - 1, 1, strip_step); // It begins outside the box, so it is a copy.
        area.at(row, in.begin) = in.copy[1];
      }
    });
    if (area.what == shared_area::kind::matrices)
      raise_to(*area.values, largest);
  }
}

expected<void> quantise_rows(const quantise_job& job, row_range rows) {
  const auto& place = job.from.place;
  row_quantiser work{job, rows.matrix};
  if (rows.begin == place.region.offset[place.whole.size() - 2])
    work.write_matrix_scale(rows.matrix);
  for_each_band(rows, place.block_rows(),
                [&](int64_t row, int64_t count) { work.quantise_band(row, count); });
  if (work.largest >= f32_infinity)
    return unexpected{not_finite_error(job.from.tensor)};
  return {};
}

error not_finite_error(std::string tensor) {
  return {errc::invalid_argument,
          "it, or a tensor whose scale it shares, has a NaN or an infinity, which cannot be "
          "quantised; find what made the trainer diverge",
          {},
          std::move(tensor)};
}

} // namespace shardwire
