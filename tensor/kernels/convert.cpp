#include "shardwire/tensor/kernels/convert.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/kernels/cast.hpp"
#include "shardwire/tensor/kernels/copy_pattern.hpp"

namespace shardwire {
namespace {

constexpr int64_t tile_side = 32;
constexpr int64_t widest_element = 8;

template <int64_t Size>
void move_elements(const std::byte* source, int64_t source_step, std::byte* target,
                   int64_t target_step, int64_t count) {
  for (int64_t i = 0; i < count; ++i)
    std::memcpy(target + i * target_step * Size, source + i * source_step * Size, Size);
}

auto mover_for(dtype type) {
  switch (size_of(type)) {
    case 1: return move_elements<1>;
    case 2: return move_elements<2>;
    case 3: return move_elements<3>;
    case 4: return move_elements<4>;
    default: return move_elements<widest_element>;
  }
}

/// A pattern that counts elements and not bytes.
copy_pattern element_pattern(geometry source, geometry target) {
  source.type = target.type = dtype::u8;
  return copy_pattern::between(source, target);
}

cast_overflow convert_rows(const view& source, const view& target, store_kind stores) {
  auto alike = source.geometry;
  alike.type = target.geometry.type;
  auto pattern = copy_pattern::between(alike, target.geometry);
  byte_range all{0, pattern.bytes()};
  if (source.geometry.type != alike.type)
    return cast_runs(source.geometry.type, source.data(), alike.type, target.data(), pattern, all,
                     stores);
  copy_runs(source.data(), target.data(), pattern, all, stores);
  return {};
}

/// For a transpose. It reads along `across` and writes along `along`, one tile at a time, so that
/// each side uses whole cache lines.
cast_overflow convert_plane(dtype from, const std::byte* source, dtype to, std::byte* target,
                            const copy_loop& along, const copy_loop& across) {
  constexpr auto line_bytes = tile_side * widest_element;
  alignas(64) std::array<std::array<std::byte, line_bytes>, tile_side + 1> tile;
  const auto source_size = size_of(from);
  const auto target_size = size_of(to);
  const auto gather = mover_for(from);
  const auto scatter = mover_for(to);
  const auto pitch = tile_side * source_size;
  auto* lines = tile.front().data();
  auto* spare = tile.back().data();
  cast_overflow found;
  for (int64_t b = 0; b < across.count; b += tile_side)
    for (int64_t a = 0; a < along.count; a += tile_side) {
      auto height = std::min(tile_side, across.count - b);
      auto width = std::min(tile_side, along.count - a);
      for (int64_t i = 0; i < width; ++i)
        gather(source + ((a + i) * along.source_stride + b * across.source_stride) * source_size,
               across.source_stride, lines + i * source_size, tile_side, height);
      for (int64_t j = 0; j < height; ++j) {
        auto* row =
            target + (a * along.target_stride + (b + j) * across.target_stride) * target_size;
        auto* cast = along.target_stride == 1 ? row : spare;
        if (auto overflow = cast_row(from, lines + j * pitch, to, cast, width))
          found = overflow;
        if (along.target_stride != 1)
          scatter(spare, 1, row, along.target_stride, width);
      }
    }
  return found;
}

void cut_from(size_t dimension, geometry_pair block, int64_t max_elements,
              std::vector<geometry_pair>& blocks) {
  if (block.to.elements() <= max_elements)
    return blocks.push_back(std::move(block));
  auto size = block.to.shape[dimension];
  auto step = std::max<int64_t>(max_elements / (block.to.elements() / size), 1);
  for (int64_t begin = 0; begin < size; begin += step) {
    auto end = std::min(begin + step, size);
    cut_from(dimension + 1,
             {*block.from.slice(dimension, begin, end), *block.to.slice(dimension, begin, end)},
             max_elements, blocks);
  }
}

} // namespace

cast_overflow convert_unchecked(const view& source, const view& target, store_kind stores) {
  auto from = source.geometry.type;
  auto to = target.geometry.type;
  auto pattern = element_pattern(source.geometry, target.geometry);
  if (pattern.run > 1 || pattern.loops.empty())
    return convert_rows(source, target, stores);
  auto& loops = pattern.loops;
  auto along = loops.back();
  loops.pop_back();
  copy_loop across{1};
  auto nearest = std::min_element(loops.begin(), loops.end(), [](const auto& a, const auto& b) {
    return std::abs(a.source_stride) < std::abs(b.source_stride);
  });
  if (nearest != loops.end()) {
    across = *nearest;
    loops.erase(nearest);
  }
  cast_overflow found;
  for (run_cursor cursor{pattern, {0, pattern.bytes()}}; !cursor.done(); cursor.advance(1)) {
    auto plane = cursor.peek();
    if (auto overflow = convert_plane(from, source.data() + plane.source * size_of(from), to,
                                      target.data() + plane.target * size_of(to), along, across))
      found = overflow;
  }
  return found;
}

expected<void> check_conversion(const view& source, const view& target) {
  SHARDWIRE_CHECK(check_readable(source));
  SHARDWIRE_CHECK(check_writable(target));
  if (source.geometry.shape != target.geometry.shape)
    return fail(
        errc::invalid_argument,
        "the source has shape {} but the destination {}; slice one, or allocate it to match",
        to_string(source.geometry.shape), to_string(target.geometry.shape));
  return check_cast(source.geometry.type, target.geometry.type);
}

expected<void> convert(const view& source, const view& target) {
  SHARDWIRE_CHECK(check_source(source));
  SHARDWIRE_CHECK(check_source(target));
  SHARDWIRE_CHECK(check_conversion(source, target));
  if (auto overflow = convert_unchecked(source, target))
    return unexpected{overflow_error(overflow.value, target.geometry.type)};
  return {};
}

std::vector<geometry_pair> cut_into_blocks(const geometry& from, const geometry& to,
                                           int64_t max_bytes) {
  std::vector<geometry_pair> blocks;
  if (to.elements() == 0)
    return blocks;
  std::vector<size_t> order(to.shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](size_t a, size_t b) {
    return std::abs(to.strides[a]) > std::abs(to.strides[b]);
  });
  geometry_pair whole{from, to};
  for (size_t i = 0; i < order.size(); ++i) {
    whole.from.shape[i] = whole.to.shape[i] = to.shape[order[i]];
    whole.from.strides[i] = from.strides[order[i]];
    whole.to.strides[i] = to.strides[order[i]];
  }
  cut_from(0, std::move(whole), std::max<int64_t>(max_bytes / size_of(to.type), 1), blocks);
  return blocks;
}

} // namespace shardwire
