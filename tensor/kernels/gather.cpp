#include "shardwire/tensor/kernels/gather.hpp"

#include <array>
#include <cstring>
#include <utility>

#include "shardwire/tensor/kernels/read_ahead.hpp"

namespace shardwire {
namespace {

// Every processor has vectors of 16 bytes, so these need no choice at run time.
using byte_lanes = uint8_t __attribute__((vector_size(16)));
using half_lanes = uint16_t __attribute__((vector_size(16)));
using word_lanes = uint32_t __attribute__((vector_size(16)));

/// The lanes of two vectors by turns, from lane `First` of each.
template <size_t First, class Lanes, size_t... Lane>
Lanes interleaved(Lanes even, Lanes odd, std::index_sequence<Lane...>) {
  return Lanes{(Lane % 2 == 0 ? even : odd)[First + Lane / 2]...};
}

/// Of as many vectors as one has lanes. Each round of interleaving moves one bit of a lane's index
/// to its vector's index, and one the other way.
template <class Lanes>
void transpose_square(const std::byte* source, int64_t stride, std::byte* target, int64_t pitch) {
  constexpr int64_t side = sizeof(Lanes) / sizeof(Lanes{}[0]);
  constexpr std::make_index_sequence<side> lanes;
  std::array<Lanes, side> square;
#pragma GCC unroll 16
  for (int64_t i = 0; i < side; ++i)
    std::memcpy(&square[i], source + i * stride, sizeof(Lanes));
#pragma GCC unroll 4
  for (int64_t round = 1; round < side; round *= 2) {
    auto before = square;
#pragma GCC unroll 8
    for (int64_t i = 0; i < side / 2; ++i) {
      square[2 * i] = interleaved<0>(before[i], before[i + side / 2], lanes);
      square[2 * i + 1] = interleaved<side / 2>(before[i], before[i + side / 2], lanes);
    }
  }
#pragma GCC unroll 16
  for (int64_t i = 0; i < side; ++i)
    std::memcpy(target + i * pitch, &square[i], sizeof(Lanes));
}

/// `Lanes` is void if no vector has elements of this size.
template <int64_t Size, class Lanes = void>
void gather_tile(const std::byte* source, copy_loop along, copy_loop across, std::byte* target,
                 int64_t pitch) {
  int64_t columns = 0; // The corner that vectors have copied.
  int64_t rows = 0;
  if constexpr (!std::is_void_v<Lanes>) {
    constexpr int64_t side = sizeof(Lanes) / Size;
    rows = across.source_stride == Size ? across.count / side * side : 0;
    for (; rows > 0 && columns + side <= along.count; columns += side) {
      const auto* first = source + columns * along.source_stride;
      for (int64_t i = 0; i < side; ++i)
        for (int64_t at = 0; at < rows * Size; at += cache_line)
          __builtin_prefetch(first + i * along.source_stride + rows * Size + at, 0, 2);
      for (int64_t row = 0; row < rows; row += side)
        transpose_square<Lanes>(first + row * Size, along.source_stride,
                                target + row * pitch + columns * Size, pitch);
    }
  }
  for (int64_t i = 0; i < along.count; ++i)
    for (int64_t row = i < columns ? rows : 0; row < across.count; ++row)
      std::memcpy(target + row * pitch + i * Size,
                  source + row * across.source_stride + i * along.source_stride, Size);
}

} // namespace

void gather_rows(const std::byte* source, int64_t size, const copy_loop& along,
                 const copy_loop& across, std::byte* target, int64_t pitch) {
  switch (size) {
    case 1: return gather_tile<1, byte_lanes>(source, along, across, target, pitch);
    case 2: return gather_tile<2, half_lanes>(source, along, across, target, pitch);
    case 3: return gather_tile<3>(source, along, across, target, pitch);
    case 4: return gather_tile<4, word_lanes>(source, along, across, target, pitch);
    default: return gather_tile<8>(source, along, across, target, pitch);
  }
}

} // namespace shardwire
