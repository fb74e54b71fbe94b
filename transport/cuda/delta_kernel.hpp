#pragma once

// What one thread does to find or apply a delta. Host code compiles it too, as it does kernels.hpp.

#include "shardwire/transport/cuda/kernels.hpp"

namespace shardwire::cuda {

/// Makes some contiguous elements of `base` equal to those of `now`, and lists those that differed.
struct compare_task {
  static constexpr int32_t most_elements = 1 << 14;

  uint64_t now = 0;
  uint64_t base = 0;
  /// Room for a record for each element. A record is two words: the element's index, and its new
  /// bits less its old. They come in no order, so that no thread has to wait for another's count.
  uint64_t records = 0;
  int32_t elements = 0;
  int32_t size = 0;

  static constexpr int64_t word_size(int64_t element) { return element < 2 ? 2 : element; }
};

struct compare_table {
  static constexpr int most_tasks = 8192;

  compare_task tasks[most_tasks];
  uint32_t changes[most_tasks];
};

/// Adds steps to elements of one target, none of which comes twice.
struct patch_task {
  uint64_t target = 0;
  int32_t first_position = 0; ///< These three are places in the table.
  int32_t first_step = 0;
  int32_t first_loop = 0;
  int32_t depth = 0; ///< The loops count elements.
  int32_t changes = 0;
  int32_t size = 0;
};

struct patch_table {
  static constexpr int most_tasks = 4096;
  static constexpr int most_loops = 3 * most_tasks;
  static constexpr int most_changes = 1 << 17;
  static constexpr int step_bytes = 1 << 19;

  patch_task tasks[most_tasks];
  copy_loop loops[most_loops];
  uint32_t positions[most_changes];
  alignas(uint64_t) uint8_t steps[step_bytes];
};

static_assert(sizeof(compare_task) == 32 && sizeof(patch_task) == 32,
              "The host and the GPU must lay them out alike.");

template <class Element, class Word = Element>
SHARDWIRE_ON_DEVICE void compare_elements(const compare_task& task, uint32_t& listed,
                                          int32_t thread, int32_t threads) {
  for (auto index = thread; index < task.elements; index += threads) {
    auto value = at<Element>(task.now + index * sizeof(Element));
    auto& old = at<Element>(task.base + index * sizeof(Element));
    if (value == old)
      continue;
#ifdef __CUDACC__
    auto record = task.records + 2 * sizeof(Word) * atomicAdd(&listed, 1);
#else
    auto record = task.records + 2 * sizeof(Word) * listed++;
#endif
    at<Word>(record) = index;
    at<Word>(record + sizeof(Word)) = static_cast<Element>(value - old);
    old = value;
  }
}

/// The share of one of a block's `threads` threads, which all count their records in `listed`.
SHARDWIRE_ON_DEVICE inline void compare_units(const compare_task& task, uint32_t& listed,
                                              int32_t thread, int32_t threads) {
  switch (task.size) {
    case 1: compare_elements<uint8_t, uint16_t>(task, listed, thread, threads); break;
    case 2: compare_elements<uint16_t>(task, listed, thread, threads); break;
    case 4: compare_elements<uint32_t>(task, listed, thread, threads); break;
    default: compare_elements<uint64_t>(task, listed, thread, threads);
  }
}

/// Views of integers need not be aligned, and a GPU faults on a misaligned word.
template <class Element>
SHARDWIRE_ON_DEVICE void add_step(uint64_t address, uint64_t step) {
  auto addend = at<Element>(step);
  if (address % sizeof(Element) == 0) {
    at<Element>(address) += addend;
    return;
  }
  for (uint32_t i = 0, carry = 0; i < sizeof(Element); ++i, carry >>= 8) {
    carry += at<uint8_t>(address + i) + static_cast<uint8_t>(uint64_t{addend} >> 8 * i);
    at<uint8_t>(address + i) = carry;
  }
}

/// The share of one of a block's `threads` threads. `loops` are the task's own.
SHARDWIRE_ON_DEVICE inline void patch_units(const patch_task& task, const copy_loop* loops,
                                            const patch_table& table, int32_t thread,
                                            int32_t threads) {
  for (auto index = thread; index < task.changes; index += threads) {
    auto position = table.positions[task.first_position + index];
    uint64_t address = task.target + locate_run(loops, task.depth, position).target;
    auto step = reinterpret_cast<uint64_t>(&table.steps[task.first_step + index * task.size]);
    switch (task.size) {
      case 1: add_step<uint8_t>(address, step); break;
      case 2: add_step<uint16_t>(address, step); break;
      case 4: add_step<uint32_t>(address, step); break;
      default: add_step<uint64_t>(address, step);
    }
  }
}

} // namespace shardwire::cuda
