#include "shardwire/tensor/kernels/digest.hpp"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>

#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/kernels/cast.hpp"
#include "shardwire/tensor/kernels/digest_kernels.hpp"
#include "shardwire/tensor/kernels/digest_loops.hpp"
#include "shardwire/tensor/kernels/gather.hpp"
#include "shardwire/tensor/kernels/read_ahead.hpp"

namespace shardwire {
namespace {

static_assert(std::endian::native == std::endian::little);

/// Rows of elements. As in `digest_loops`, strides are in bytes and in positions.
struct digest_plane {
  const std::byte* data = nullptr;
  int64_t first = 0;
  copy_loop along;
  copy_loop across{1};
};

template <int64_t Size>
digest sum_of_terms(const digest_plane& plane) {
  digest sum = 0;
  for (int64_t row = 0; row < plane.across.count; ++row) {
    const auto* data = plane.data + row * plane.across.source_stride;
    auto first = plane.first + row * plane.across.target_stride;
    for (int64_t i = 0; i < plane.along.count; ++i) {
      uint64_t bits = 0;
      std::memcpy(&bits, data + i * Size, Size);
      sum += digest_term(Size, first + i * plane.along.target_stride, bits);
    }
  }
  return sum;
}

/// For rows that are contiguous in memory and need no cast.
digest digest_in_place(const digest_plane& plane, int64_t size) {
  if (plane.along.target_stride == 1 && fits_in_words(size))
    return digest_rows(plane.data, size, plane.first, plane.along.count, plane.across);
  switch (size) {
    case 1: return sum_of_terms<1>(plane);
    case 2: return sum_of_terms<2>(plane);
    case 3: return sum_of_terms<3>(plane);
    case 4: return sum_of_terms<4>(plane);
    default: return sum_of_terms<8>(plane);
  }
}

/// For rows that are contiguous in memory. It casts a piece at a time, which stays in the cache.
digest digest_cast(const digest_plane& plane, dtype from, dtype to) {
  const auto size = size_of(to);
  if (from == to)
    return digest_in_place(plane, size);
  constexpr int64_t piece = 512;
  alignas(cache_line) std::array<std::byte, piece * sizeof(double)> cast;
  const auto& [data, first, along, across] = plane;
  const auto length = along.count * along.source_stride;
  const auto ahead = across.count == 1 || length > prefetch_distance
                         ? prefetch_distance
                         : prefetch_distance / length * across.source_stride;
  digest sum = 0;
  for (int64_t row = 0; row < across.count; ++row)
    for (int64_t done = 0; done < along.count; done += piece) {
      auto count = std::min(piece, along.count - done);
      const auto* source = data + row * across.source_stride + done * along.source_stride;
      if (length * across.count > prefetch_distance)
        for (int64_t at = 0; at < count * along.source_stride; at += cache_line)
          __builtin_prefetch(source + ahead + at);
      cast_row(from, source, to, cast.data(), count);
      auto position = first + row * across.target_stride + done * along.target_stride;
      sum += digest_in_place({cast.data(), position, {count, size, along.target_stride}}, size);
    }
  return sum;
}

/// Rows with gaps, as in a transposed view, are gathered a tile at a time.
digest digest_any_plane(const digest_plane& plane, dtype from, dtype to) {
  const auto size = size_of(from);
  if (plane.along.source_stride == size)
    return digest_cast(plane, from, to);
  constexpr int64_t tile_rows = 64;
  constexpr int64_t row_bytes = 256;
  constexpr int64_t pitch = row_bytes + cache_line; // So that the rows use all of the cache's sets.
  alignas(cache_line) std::array<std::byte, tile_rows * pitch> tile;
  const auto& [data, first, along, across] = plane;
  const auto columns = row_bytes / size;
  digest sum = 0;
  for (int64_t column = 0; column < along.count; column += columns)
    for (int64_t row = 0; row < across.count; row += tile_rows) {
      auto width = std::min(columns, along.count - column);
      auto height = std::min(tile_rows, across.count - row);
      gather_rows(data + row * across.source_stride + column * along.source_stride, size,
                  {width, along.source_stride}, {height, across.source_stride}, tile.data(), pitch);
      sum += digest_cast({tile.data(),
                          first + row * across.target_stride + column * along.target_stride,
                          {width, size, along.target_stride},
                          {height, pitch, across.target_stride}},
                         from, to);
    }
  return sum;
}

/// It uses up the loops.
digest digest_all(digest_loops& nest, dtype from, dtype to) {
  if (nest.depth == 0)
    return 0;
  digest_plane plane{.along = nest.loops[--nest.depth]};
  if (nest.depth > 0) {
    auto* nearest = std::min_element(nest.loops.data(), nest.loops.data() + nest.depth,
                                     [](const auto& a, const auto& b) {
                                       return std::abs(a.source_stride) < std::abs(b.source_stride);
                                     });
    plane.across = std::exchange(*nearest, nest.innermost());
    --nest.depth;
  }
  int64_t planes = 1;
  for (int64_t level = 0; level < nest.depth; ++level)
    planes *= nest.loops[level].count;
  digest sum = 0;
  for (int64_t i = 0; i < planes; ++i) {
    auto start = locate_run(nest.loops.data(), nest.depth, i);
    plane.data = nest.data + start.source;
    plane.first = nest.first + start.target;
    sum += digest_any_plane(plane, from, to);
  }
  return sum;
}

/// Keeps one half of the longest loop. Contiguous rows are left long, since those are the fastest.
void keep_half(digest_loops& nest, int64_t size, bool is_upper) {
  auto length_of = [size](const copy_loop& loop) {
    bool is_row = loop.source_stride == size && loop.target_stride == 1;
    return loop.count <= 1 ? 0 : 1 + (is_row ? loop.count / prefetch_distance : loop.count);
  };
  auto& longest =
      *std::max_element(nest.loops.data(), nest.loops.data() + nest.depth,
                        [&](const auto& a, const auto& b) { return length_of(a) < length_of(b); });
  auto lower = longest.count / 2;
  if (is_upper) {
    nest.data += lower * longest.source_stride;
    nest.first += lower * longest.target_stride;
  }
  longest.count = is_upper ? longest.count - lower : lower;
  if (longest.count == 0)
    nest.depth = 0;
}

/// Each sample misses the cache. So a run is prefetched when it is found, and summed only once
/// several more have been found.
class sample_queue {
public:
  /// Adds the samples from `begin` up to `end` to `sum`, by the time that `finish` returns.
  void add(const digest_part& part, const digest_loops& nest, uint64_t seed, int64_t begin,
           int64_t end, digest& sum) {
    const auto& row = nest.loops[nest.depth - 1];
    for (auto sample = begin; sample < end; ++sample) {
      auto index = nest.grid.start(sample, seed);
      for (auto stop = std::min(index + nest.grid.run, nest.grid.elements); index < stop;) {
        auto start = locate_element(nest.loops.data(), nest.depth, index);
        auto count = std::min(stop - index, row.count - start.column);
        push({nest.data + start.bytes,
              nest.first + start.position,
              {count, row.source_stride, row.target_stride},
              part.memory.geometry.type,
              part.type,
              &sum});
        index += count;
      }
    }
  }

  void finish() {
    while (summed_ < found_)
      sum_oldest();
  }

private:
  struct run {
    const std::byte* data = nullptr;
    int64_t first = 0;
    copy_loop along;
    dtype from = dtype::u8;
    dtype to = dtype::u8;
    digest* sum = nullptr;
  };

  void push(const run& next) {
    __builtin_prefetch(next.data);
    __builtin_prefetch(next.data + next.along.count / 2 * next.along.source_stride);
    __builtin_prefetch(next.data + (next.along.count - 1) * next.along.source_stride);
    if (found_ - summed_ == runs_.size())
      sum_oldest();
    runs_[found_++ % runs_.size()] = next;
  }

  void sum_oldest() {
    const auto& one = runs_[summed_++ % runs_.size()];
    *one.sum += digest_any_plane({one.data, one.first, one.along}, one.from, one.to);
  }

  std::array<run, 16> runs_;
  size_t found_ = 0;
  size_t summed_ = 0;
};

} // namespace

digest_part digest_part::of(view memory, const dims& global_shape, const dims& offset) {
  auto type = memory.geometry.type;
  digest_part part{std::move(memory), 0, geometry::dense(type, global_shape).strides, type};
  for (size_t i = 0; i < std::min(offset.size(), part.steps.size()); ++i)
    part.first += offset[i] * part.steps[i];
  return part;
}

expected<void> check_digest_part(const digest_part& part) {
  const auto& layout = part.memory.geometry;
  SHARDWIRE_CHECK(check_readable(part.memory));
  if (part.steps.size() != layout.shape.size())
    return fail(errc::invalid_argument, "a part of shape {} has steps {}; give one per dimension",
                to_string(layout.shape), to_string(part.steps));
  if (part.samples < 0)
    return fail(errc::invalid_argument, "a part asks for {} samples; use 0 for every element",
                part.samples);
  return check_cast(layout.type, part.type);
}

digest digest_of(const digest_part& part, uint64_t seed) {
  return digest_of_slice(part, seed, 0, 1);
}

void add_digests(std::span<const digest_part> parts, uint64_t seed, std::span<digest> sums) {
  digest_loops nest;
  sample_queue samples;
  for (size_t i = 0; i < parts.size(); ++i) {
    const auto& part = parts[i];
    if (part.memory.device.kind != device_kind::cpu)
      continue;
    nest.assign(part, digest_loops::order::by_position);
    if (nest.grid.samples > 0)
      samples.add(part, nest, seed, 0, nest.grid.samples, sums[i]);
    else
      sums[i] += digest_all(nest, part.memory.geometry.type, part.type);
  }
  samples.finish();
}

digest digest_of_slice(const digest_part& part, uint64_t seed, int64_t slice, int64_t slices) {
  digest_loops nest;
  nest.assign(part, digest_loops::order::by_position);
  if (auto all = nest.grid.samples; all > 0) {
    auto each = (all - 1) / slices + 1;
    digest sum = 0;
    sample_queue samples;
    samples.add(part, nest, seed, slice * each, std::min((slice + 1) * each, all), sum);
    samples.finish();
    return sum;
  }
  auto from = part.memory.geometry.type;
  for (auto bit = slices / 2; bit > 0 && nest.depth > 0; bit /= 2)
    keep_half(nest, size_of(from), (slice & bit) != 0);
  return digest_all(nest, from, part.type);
}

int64_t digest_cost(const digest_part& part) {
  constexpr int64_t cache_miss = 1024;
  constexpr int64_t gathering = 4; // How many times slower it is.
  constexpr int64_t most = int64_t{1} << 40;
  const auto& layout = part.memory.geometry;
  auto elements = std::min(layout.elements(), most);
  auto factor = layout.strides.empty() || layout.strides.back() == 1 ? 1 : gathering;
  bool is_sampled =
      part.samples > 0 && part.samples < elements * size_of(part.type) / digest_sample_bytes;
  return cache_miss +
         factor * (is_sampled ? part.samples * cache_miss : elements * size_of(layout.type));
}

} // namespace shardwire
