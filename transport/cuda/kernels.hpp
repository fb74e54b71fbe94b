#pragma once

// What one thread of each kernel does. Host code compiles it too, so that it is tested everywhere.

#include <cstring>

#include "shardwire/tensor/kernels/copy_loop.hpp"
#include "shardwire/tensor/kernels/rounding.hpp"

#ifdef __CUDACC__
#define SHARDWIRE_ON_DEVICE __device__
#else
#define SHARDWIRE_ON_DEVICE
#endif

namespace shardwire::cuda {

enum class number_format : int32_t { bits, f16, bf16, f32, f64 };

/// A range of the units of a strided copy. A unit is one element of a cast, or else as many bytes
/// as alignment allows.
struct copy_arguments {
  static constexpr int most_loops = 32;

  uint64_t source = 0;
  uint64_t target = 0;
  int64_t first = 0;
  int64_t count = 0;
  int64_t run = 0; ///< In units.
  int32_t source_size = 0;
  int32_t target_size = 0;
  number_format from = number_format::bits;
  number_format to = number_format::bits;
  int64_t depth = 0;
  copy_loop loops[most_loops];
  uint64_t overflow = 0; ///< Where a cast leaves a finite value that it made infinite, as an F64.
  uint32_t overflow_threshold = 0;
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
SHARDWIRE_ON_DEVICE inline void cast_element(const copy_arguments& job, uint64_t source,
                                             uint64_t target, uint64_t& overflow) {
  auto bits = load_as_f32(job.from, source);
  store_f32_as(job.to, target, bits);
  if ((bits & f32_magnitude) < job.overflow_threshold)
    return;
  auto value = job.from == number_format::f64 ? at<uint64_t>(source) : f32_to_f64(bits);
  if (value << 1 < uint64_t{0x7FF} << 53)
    overflow = value;
}

/// The share of one of `threads` threads.
SHARDWIRE_ON_DEVICE inline void copy_units(const copy_arguments& job, int64_t thread,
                                           int64_t threads) {
  uint64_t overflow = 0;
  for (auto unit = job.first + thread; unit < job.first + job.count; unit += threads) {
    auto start = locate_run(job.loops, job.depth, unit / job.run);
    uint64_t source = job.source + start.source + unit % job.run * job.source_size;
    uint64_t target = job.target + start.target + unit % job.run * job.target_size;
    switch (job.from == job.to ? job.source_size : 0) {
      case 1: at<uint8_t>(target) = at<uint8_t>(source); break;
      case 2: at<uint16_t>(target) = at<uint16_t>(source); break;
      case 4: at<uint32_t>(target) = at<uint32_t>(source); break;
      case 8: at<uint64_t>(target) = at<uint64_t>(source); break;
      case 16: at<widest_unit>(target) = at<widest_unit>(source); break;
      default: cast_element(job, source, target, overflow);
    }
  }
  if (overflow != 0) // Threads may race here, and any one's value will do.
    at<uint64_t>(job.overflow) = overflow;
}

} // namespace shardwire::cuda
