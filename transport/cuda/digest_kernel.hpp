#pragma once

// What one thread of the digest kernel does. Host code compiles it too, as it does kernels.hpp.

#include "shardwire/tensor/kernels/digest_terms.hpp"
#include "shardwire/transport/cuda/kernels.hpp"

namespace shardwire::cuda {

/// What one block of threads sums: a range of the units of one part. A unit is one element, of the
/// part or of its samples, or else `width` elements that make 16 aligned bytes of the tensor.
struct digest_task {
  uint64_t address = 0;
  int64_t first = 0; ///< The position there.
  int64_t begin = 0;
  int64_t end = 0;
  sample_grid grid;
  int32_t first_loop = 0; ///< In the table. The loops count units.
  int32_t depth = 0;
  number_format from = number_format::bits;
  number_format to = number_format::bits;
  int16_t source_size = 0;
  int16_t size = 0; ///< After the cast.
  int32_t width = 1;
};

static_assert(sizeof(digest_task) == 96, "The host and the GPU must lay it out alike.");

/// The work of one launch, in pinned host memory. Each block leaves a sum of its own, so nothing
/// needs to be cleared beforehand or allocated on the GPU.
struct digest_table {
  static constexpr int most_tasks = 8192;
  static constexpr int most_loops = 3 * most_tasks;

  digest_task tasks[most_tasks];
  copy_loop loops[most_loops];
  uint64_t sums[most_tasks];
};

/// An element after its cast.
SHARDWIRE_ON_DEVICE inline uint64_t load_bits(const digest_task& task, uint64_t address) {
  if (task.from != task.to)
    return f32_as(task.to, load_as_f32(task.from, address));
  switch ((address & (task.size - 1)) == 0 ? task.size : 0) {
    case 2: return at<uint16_t>(address);
    case 4: return at<uint32_t>(address);
    case 8: return at<uint64_t>(address);
    default: break;
  }
  uint64_t bits = 0;
  for (int i = 0; i < task.size; ++i)
    bits |= uint64_t{at<uint8_t>(address + i)} << 8 * i;
  return bits;
}

/// The sum of the terms of a unit of 16 bytes, which share their block's key.
SHARDWIRE_ON_DEVICE inline uint64_t digest_wide_unit(const digest_task& task, uint64_t address,
                                                     uint64_t position) {
  auto cast_half = [&](uint64_t start) {
    uint64_t bits = 0;
    for (int i = 0; i < task.width / 2; ++i)
      bits |= load_bits(task, start + i * task.source_size) << 8 * task.size * i;
    return bits;
  };
  auto [low, high] =
      task.from == task.to
          ? at<widest_unit>(address)
          : widest_unit{cast_half(address), cast_half(address + task.width / 2 * task.source_size)};
  auto place = position * task.size;
  auto words = (low & 0xFFFF'FFFF) * word_key(place) + (low >> 32) * word_key(place + 4) +
               (high & 0xFFFF'FFFF) * word_key(place + 8) + (high >> 32) * word_key(place + 12);
  return block_key(place) * words + task.width * digest_increment;
}

/// The share of one of a block's `threads` threads. `loops` are the task's own.
SHARDWIRE_ON_DEVICE inline uint64_t digest_units(const digest_task& task, const copy_loop* loops,
                                                 uint64_t seed, int64_t thread, int64_t threads) {
  uint64_t sum = 0;
  for (auto unit = task.begin + thread; unit < task.end; unit += threads) {
    auto index = unit;
    if (task.grid.samples > 0)
      index = task.grid.start(unit / task.grid.run, seed) + unit % task.grid.run;
    if (index >= task.grid.elements)
      continue;
    auto found = locate_element(loops, task.depth, index);
    uint64_t address = task.address + found.bytes;
    uint64_t position = task.first + found.position;
    sum += task.width > 1 ? digest_wide_unit(task, address, position)
                          : digest_term(task.size, position, load_bits(task, address));
  }
  return sum;
}

} // namespace shardwire::cuda
