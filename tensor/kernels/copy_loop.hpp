#pragma once

// The index arithmetic of strided copies, which the CPU's and the GPU's share.

#include <cstdint>

namespace shardwire {

/// One level of a nested copy loop. Strides are in bytes.
struct copy_loop {
  int64_t count = 0;
  int64_t source_stride = 0;
  int64_t target_stride = 0;

  bool operator==(const copy_loop&) const = default;
};

/// As offsets from the first elements.
struct run_start {
  int64_t source = 0;
  int64_t target = 0;
};

/// `loops` go from the outermost. `indices` gets each one's index, if it is set.
constexpr run_start locate_run(const copy_loop* loops, int64_t depth, int64_t run,
                               int64_t* indices = nullptr) {
  run_start start;
  for (auto level = depth; level-- > 0;) {
    auto index = run % loops[level].count;
    run /= loops[level].count;
    start.source += index * loops[level].source_stride;
    start.target += index * loops[level].target_stride;
    if (indices != nullptr)
      indices[level] = index;
  }
  return start;
}

} // namespace shardwire
