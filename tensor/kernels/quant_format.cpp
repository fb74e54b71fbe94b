#include "shardwire/tensor/kernels/quant_format.hpp"

#include <array>

#include "shardwire/base/fail.hpp"

namespace shardwire {

namespace {

constexpr std::array<quant_traits, 6> quant_formats{{
    {quant_format::fp8_block, "fp8_block", dtype::f8_e4m3, 128, 128, dtype::f32, "_scale_inv", ""},
    {quant_format::fp8_tensor, "fp8_tensor", dtype::f8_e4m3, 1, 0, dtype::f32, "", "_scale"},
    {quant_format::fp8_channel, "fp8_channel", dtype::f8_e4m3, 1, 0, dtype::f32, "_scale", ""},
    {quant_format::mxfp8, "mxfp8", dtype::f8_e4m3, 1, 32, dtype::u8, "_scale", ""},
    {quant_format::mxfp4, "mxfp4", dtype::u8, 1, 32, dtype::u8, "_scale", ""},
    {quant_format::nvfp4, "nvfp4", dtype::u8, 1, 16, dtype::f8_e4m3, "_scale", "_global_scale"},
}};

int64_t steps_to_cover(int64_t length, int64_t step) {
  return (length + step - 1) / step;
}

void set_range(box& region, size_t dimension, int64_t begin, int64_t end) {
  region.offset[dimension] = begin;
  region.shape[dimension] = std::max<int64_t>(end - begin, 0);
}

} // namespace

std::span<const quant_traits> all_quant_formats() {
  return quant_formats;
}

expected<quant_format> parse_quant_format(std::string_view name) {
  std::string names;
  for (const auto& one : quant_formats) {
    if (one.name == name)
      return one.format;
    names += (names.empty() ? "" : ", ") + std::string{one.name};
  }
  return fail(errc::invalid_argument, "there is no quantised format '{}'; use one of {}", name,
              names);
}

expected<quantised_box> quantised_box::of(quant_format format, dims whole, box region) {
  if (whole.size() < 2)
    return fail(errc::plan,
                "it has shape {}, and only matrices are quantised; leave it unquantised",
                to_string(whole));
  if (has_fp4_codes(format) && whole.back() % 2 != 0)
    return fail(errc::plan,
                "it has {} columns, and {} packs them in pairs; leave it unquantised, or choose an "
                "FP8 format",
                whole.back(), traits_of(format).name);
  return quantised_box{format, std::move(whole), std::move(region)};
}

int64_t quantised_box::block_columns() const {
  auto columns = traits_of(format).block_columns;
  return columns > 0 ? columns : std::max<int64_t>(whole.back(), 1);
}

box quantised_box::codes() const {
  auto found = region;
  if (has_fp4_codes(format))
    set_range(found, whole.size() - 1, steps_to_cover(region.offset.back(), 2),
              steps_to_cover(region.offset.back() + region.shape.back(), 2));
  return found;
}

box quantised_box::blocks() const {
  auto found = region;
  auto last = whole.size() - 1;
  for (auto [i, step] : {std::pair{last - 1, block_rows()}, {last, block_columns()}})
    set_range(found, i, region.offset[i] / step,
              steps_to_cover(region.offset[i] + region.shape[i], step));
  return found;
}

box quantised_box::matrices() const {
  if (whole.size() == 2)
    return box::whole({1});
  return {{region.offset.begin(), region.offset.end() - 2},
          {region.shape.begin(), region.shape.end() - 2}};
}

box quantised_box::elements_of(box cells) const {
  auto last = whole.size() - 1;
  for (auto [i, step] : {std::pair{last - 1, block_rows()}, {last, block_columns()}})
    set_range(cells, i, cells.offset[i] * step,
              std::min((cells.offset[i] + cells.shape[i]) * step, whole[i]));
  return cells;
}

std::vector<shared_area> quantised_box::areas(int64_t column) const {
  std::vector<shared_area> found;
  auto last = whole.size() - 1;
  if (!traits_of(format).matrix_suffix.empty())
    found.push_back({shared_area::kind::matrices, matrices()});
  if (!traits_of(format).block_suffix.empty()) {
    auto uncut = blocks();
    for (auto [i, step] : {std::pair{last - 1, block_rows()}, {last, block_columns()}}) {
      auto end = region.offset[i] + region.shape[i];
      set_range(uncut, i, steps_to_cover(region.offset[i], step),
                end == whole[i] ? steps_to_cover(end, step) : end / step);
    }
    for (auto& cells : uncut.elements() > 0 ? difference(blocks(), {uncut}) : std::vector{blocks()})
      found.push_back({shared_area::kind::blocks, std::move(cells)});
  }
  if (has_fp4_codes(format) && column % 2 != 0) {
    found.push_back({shared_area::kind::column, region});
    set_range(found.back().cells, last, column, column + 1);
  }
  return found;
}

int64_t cell_count(std::span<const shared_area> areas) {
  int64_t cells = 0;
  for (const auto& one : areas)
    cells += one.cells.elements();
  return cells;
}

} // namespace shardwire
