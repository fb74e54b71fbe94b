#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "shardwire/tensor/core/geometry.hpp"
#include "shardwire/tensor/kernels/copy_loop.hpp"

namespace shardwire {

/// A strided copy reduced to nested loops around one run that is contiguous on both sides.
/// Its bytes are numbered in loop order, so any range of them is a unit of work.
struct copy_pattern {
  int64_t run = 0;
  std::vector<copy_loop> loops; ///< Outermost first; at most `max_dimensions`.

  /// For two geometries of one shape and element size. Adjacent runs are merged.
  static copy_pattern between(const geometry& source, const geometry& target);

  int64_t runs() const;
  int64_t bytes() const { return run * runs(); }

  /// The same copy with source and target exchanged.
  copy_pattern reversed() const;

  /// The same source bytes in the same order, into a contiguous target.
  copy_pattern packed() const;

  bool operator==(const copy_pattern&) const = default;
};

/// Contiguous bytes, as offsets from the first elements of the source and the target.
struct byte_run {
  int64_t source = 0;
  int64_t target = 0;
  int64_t length = 0;
};

/// Walks a range of a pattern's bytes, run by run. The pattern must outlive it.
class run_cursor {
public:
  run_cursor() = default;
  run_cursor(const copy_pattern& pattern, byte_range range);

  bool done() const { return remaining_ == 0; }
  int64_t remaining() const { return remaining_; }

  /// What is left of the current run.
  byte_run peek() const {
    return {source_ + within_, target_ + within_, std::min(pattern_->run - within_, remaining_)};
  }

  /// Moves on by at most `peek().length` bytes.
  void advance(int64_t bytes) {
    remaining_ -= bytes;
    within_ += bytes;
    if (within_ == pattern_->run && remaining_ > 0)
      enter_next_run();
  }

private:
  void enter_next_run() {
    within_ = 0;
    for (size_t level = pattern_->loops.size(); level-- > 0;) {
      const auto& loop = pattern_->loops[level];
      if (++index_[level] < loop.count) {
        source_ += loop.source_stride;
        target_ += loop.target_stride;
        return;
      }
      index_[level] = 0;
      source_ -= loop.source_stride * (loop.count - 1);
      target_ -= loop.target_stride * (loop.count - 1);
    }
  }

  const copy_pattern* pattern_ = nullptr;
  int64_t remaining_ = 0;
  int64_t within_ = 0;
  int64_t source_ = 0;
  int64_t target_ = 0;
  std::array<int64_t, max_dimensions> index_{};
};

} // namespace shardwire
