#pragma once

// What one thread of each kernel does. Host code compiles it too, so that it is tested everywhere.

#include <cstring>
#include <type_traits>

#include "shardwire/tensor/kernels/copy_loop.hpp"
#include "shardwire/tensor/kernels/rounding.hpp"

#ifdef __CUDACC__
#define SHARDWIRE_ON_DEVICE __device__
#else
#define SHARDWIRE_ON_DEVICE
#endif

namespace shardwire::cuda {

enum class number_format : int32_t { bits, f16, bf16, f32, f64 };

inline constexpr int deepest_nest = 32;

/// Every kernel but the atomic takes its work from a table in pinned host memory, with one task for
/// each block of threads. So one launch serves thousands of tensors.
struct table_arguments {
  uint64_t table = 0;
  uint64_t seed = 0; ///< For digests.
};

/// A range of the units of a strided copy or cast. A unit is `width` elements of one row, or fewer
/// at the row's end. The elements of a plain copy are bytes.
struct copy_task {
  static constexpr int32_t wide_cast = 8;

  uint64_t source = 0;
  uint64_t target = 0;
  int64_t run = 0; ///< The elements of a row.
  int64_t units_in_row = 0;
  int64_t first_row = 0;
  int64_t first_unit = 0; ///< In that row.
  int32_t units = 0;
  int32_t width = 1;
  int32_t first_loop = 0; ///< In the table.
  int32_t depth = 0;
  int16_t source_size = 1;
  int16_t target_size = 1;
  number_format from = number_format::bits;
  number_format to = number_format::bits;
  uint32_t overflow_threshold = 0;
};

static_assert(sizeof(copy_task) == 80, "The host and the GPU must lay it out alike.");

struct copy_table {
  static constexpr int most_tasks = 8192;
  static constexpr int most_loops = 3 * most_tasks;

  copy_task tasks[most_tasks];
  copy_loop loops[most_loops];
  uint64_t overflows[most_tasks]; ///< A finite value that a cast made infinite, as an F64, or 0.
};

struct atomic_arguments {
  uint64_t word = 0;
  uint64_t old_value = 0; ///< Where it goes.
  uint64_t compare = 0;
  uint64_t operand = 0;
  bool swap = false;
};

struct alignas(16) widest_unit {
  uint64_t low;
  uint64_t high;
};

template <class T>
SHARDWIRE_ON_DEVICE T& at(uint64_t address) {
  return *reinterpret_cast<T*>(address);
}

template <class To, class From>
SHARDWIRE_ON_DEVICE To same_bits(From value) {
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}

// A NaN keeps its sign and the top of its payload, and becomes quiet, as it does on the CPU. A GPU
// need not do that by itself, and digests compare bits.

SHARDWIRE_ON_DEVICE inline uint32_t f64_to_f32(uint64_t bits) {
  if (bits << 1 > uint64_t{0x7FF} << 53)
    return (bits >> 32 & 0x8000'0000) | 0x7FC0'0000 | (bits >> 29 & 0x7F'FFFF);
  return same_bits<uint32_t>(static_cast<float>(same_bits<double>(bits)));
}

SHARDWIRE_ON_DEVICE inline uint64_t f32_to_f64(uint32_t bits) {
  if ((bits & f32_magnitude) > f32_infinity)
    return uint64_t{bits >> 31} << 63 | uint64_t{0xFFF} << 51 | uint64_t{bits & 0x7F'FFFF} << 29;
  return same_bits<uint64_t>(double{same_bits<float>(bits)});
}

SHARDWIRE_ON_DEVICE inline uint32_t load_as_f32(number_format from, uint64_t address) {
  switch (from) {
    case number_format::f16: return f16_to_f32(at<uint16_t>(address));
    case number_format::bf16: return bf16_to_f32(at<uint16_t>(address));
    case number_format::f64: return f64_to_f32(at<uint64_t>(address));
    default: return at<uint32_t>(address);
  }
}

SHARDWIRE_ON_DEVICE inline uint64_t f32_as(number_format to, uint32_t bits) {
  switch (to) {
    case number_format::f16: return f32_to_f16(bits);
    case number_format::bf16: return f32_to_bf16(bits);
    case number_format::f64: return f32_to_f64(bits);
    default: return bits;
  }
}

SHARDWIRE_ON_DEVICE inline void store_f32_as(number_format to, uint64_t address, uint32_t bits) {
  switch (auto cast = f32_as(to, bits); to) {
    case number_format::f32: at<uint32_t>(address) = cast; break;
    case number_format::f64: at<uint64_t>(address) = cast; break;
    default: at<uint16_t>(address) = cast;
  }
}

/// Sets `overflow` to the element, as an F64, if it is finite and its cast is not.
SHARDWIRE_ON_DEVICE inline void cast_element(const copy_task& task, uint64_t source,
                                             uint64_t target, uint64_t& overflow) {
  auto bits = load_as_f32(task.from, source);
  store_f32_as(task.to, target, bits);
  if ((bits & f32_magnitude) < task.overflow_threshold)
    return;
  auto value = task.from == number_format::f64 ? at<uint64_t>(source) : f32_to_f64(bits);
  if (value << 1 < uint64_t{0x7FF} << 53)
    overflow = value;
}

/// A wide unit of a cast, which a GPU loads and stores in steps of 16 bytes.
template <number_format Format>
struct alignas(16) wide_unit {
  std::conditional_t<Format == number_format::f32, uint32_t, uint16_t> bits[copy_task::wide_cast];
};

template <number_format From, number_format To>
SHARDWIRE_ON_DEVICE void cast_wide(uint64_t source, uint64_t target, uint32_t threshold,
                                   uint64_t& overflow) {
  const auto given = at<wide_unit<From>>(source);
  wide_unit<To> made{};
  uint32_t too_large = 0;
  for (int i = 0; i < copy_task::wide_cast; ++i) {
    uint32_t bits = From == number_format::f32    ? given.bits[i]
                    : From == number_format::bf16 ? bf16_to_f32(given.bits[i])
                                                  : f16_to_f32(given.bits[i]);
    made.bits[i] = f32_as(To, bits);
    if (auto magnitude = bits & f32_magnitude; magnitude >= threshold && magnitude < f32_infinity)
      too_large = bits;
  }
  at<wide_unit<To>>(target) = made;
  if (too_large != 0)
    overflow = f32_to_f64(too_large);
}

SHARDWIRE_ON_DEVICE inline void cast_unit(const copy_task& task, uint64_t source, uint64_t target,
                                          int64_t count, uint64_t& overflow) {
  using enum number_format;
  auto limit = task.overflow_threshold;
  if (count < copy_task::wide_cast)
    for (int64_t i = 0; i < count; ++i)
      cast_element(task, source + i * task.source_size, target + i * task.target_size, overflow);
  else if (task.from == f32)
    task.to == bf16 ? cast_wide<f32, bf16>(source, target, limit, overflow)
                    : cast_wide<f32, f16>(source, target, limit, overflow);
  else if (task.from == bf16)
    task.to == f32 ? cast_wide<bf16, f32>(source, target, limit, overflow)
                   : cast_wide<bf16, f16>(source, target, limit, overflow);
  else
    task.to == f32 ? cast_wide<f16, f32>(source, target, limit, overflow)
                   : cast_wide<f16, bf16>(source, target, limit, overflow);
}

/// A unit starts at a multiple of its width, which is a power of two, and so does a short one.
SHARDWIRE_ON_DEVICE inline void copy_unit(uint64_t source, uint64_t target, int64_t bytes) {
  switch (bytes) {
    case 16: at<widest_unit>(target) = at<widest_unit>(source); break;
    case 8: at<uint64_t>(target) = at<uint64_t>(source); break;
    case 4: at<uint32_t>(target) = at<uint32_t>(source); break;
    case 2: at<uint16_t>(target) = at<uint16_t>(source); break;
    default:
      for (int64_t i = 0; i < bytes; ++i)
        at<uint8_t>(target + i) = at<uint8_t>(source + i);
  }
}

/// For a task that is whole units of 16 bytes in one row, as most of a large copy is. Each thread
/// loads several before it stores one, since a GPU reaches its bandwidth only with many in flight.
SHARDWIRE_ON_DEVICE inline void copy_within_row(const copy_task& task, run_start row,
                                                int32_t thread, int32_t threads) {
  constexpr int in_flight = 4;
  const auto* source = &at<widest_unit>(task.source + row.source) + task.first_unit;
  auto* target = &at<widest_unit>(task.target + row.target) + task.first_unit;
  auto unit = thread;
  for (; unit + (in_flight - 1) * threads < task.units; unit += in_flight * threads) {
    widest_unit loaded[in_flight];
    for (int i = 0; i < in_flight; ++i)
      loaded[i] = source[unit + i * threads];
    for (int i = 0; i < in_flight; ++i)
      target[unit + i * threads] = loaded[i];
  }
  for (; unit < task.units; unit += threads)
    target[unit] = source[unit];
}

/// The share of one of a block's `threads` threads. `loops` are the task's own. It gives an
/// overflow as the table has it. Division is slow on a GPU, so it divides only to enter a row.
SHARDWIRE_ON_DEVICE inline uint64_t copy_units(const copy_task& task, const copy_loop* loops,
                                               int32_t thread, int32_t threads) {
  if (constexpr int64_t widest = sizeof(widest_unit);
      task.width == widest && (task.first_unit + task.units) * widest <= task.run) {
    copy_within_row(task, locate_run(loops, task.depth, task.first_row), thread, threads);
    return 0;
  }
  uint64_t overflow = 0;
  auto row = task.first_row;
  auto in_row = task.first_unit + thread;
  run_start start;
  for (auto unit = thread; unit < task.units; unit += threads, in_row += threads) {
    if (unit == thread || in_row >= task.units_in_row) {
      row += in_row / task.units_in_row;
      in_row %= task.units_in_row;
      start = locate_run(loops, task.depth, row);
    }
    auto first = in_row * task.width;
    auto count = task.run - first < task.width ? task.run - first : task.width;
    uint64_t source = task.source + start.source + first * task.source_size;
    uint64_t target = task.target + start.target + first * task.target_size;
    if (task.from == task.to)
      copy_unit(source, target, count);
    else
      cast_unit(task, source, target, count, overflow);
  }
  return overflow;
}

} // namespace shardwire::cuda
