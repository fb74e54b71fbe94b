#pragma once

#include "shardwire/tensor/kernels/copy_pattern.hpp"

namespace shardwire {

inline constexpr int64_t cache_line = 64;
inline constexpr int64_t prefetch_distance = 4096; ///< In bytes of the source.

/// Walks a range of a pattern's bytes, and says for each run which source bytes to prefetch
/// meanwhile. The hardware's prefetcher stops at every page and does not follow short rows.
class read_ahead {
public:
  struct step {
    byte_run run;
    int64_t upcoming = 0; ///< Where as many source bytes start. At the end, they are the run's own.
  };

  /// `distance` is in the pattern's bytes, and a multiple of the element size.
  read_ahead(const copy_pattern& pattern, byte_range range, int64_t distance)
      : cursor_(pattern, range) {
    // Whole rows ahead, so that no short row is cut.
    auto lead =
        0 < pattern.run && pattern.run < distance ? distance / pattern.run * pattern.run : distance;
    if (lead < range.size())
      ahead_ = run_cursor{pattern, {range.begin + lead, range.end}};
  }

  bool done() const { return cursor_.done(); }

  step next() {
    auto run = cursor_.peek();
    auto upcoming = ahead_.done() ? run : ahead_.peek();
    run.length = std::min(run.length, upcoming.length);
    cursor_.advance(run.length);
    if (!ahead_.done())
      ahead_.advance(run.length);
    return {run, upcoming.source};
  }

private:
  run_cursor cursor_;
  run_cursor ahead_;
};

} // namespace shardwire
