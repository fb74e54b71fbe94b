#include "shardwire/tensor/kernels/copy_pattern.hpp"

#include <cstdlib>
#include <utility>

namespace shardwire {
namespace {

bool continues(int64_t inner_stride, int64_t inner_count, int64_t outer_stride) {
  int64_t next = 0;
  return !__builtin_mul_overflow(inner_stride, inner_count, &next) && next == outer_stride;
}

/// `levels` go from the innermost to the outermost.
copy_pattern merged(int64_t run, const std::vector<copy_loop>& levels) {
  copy_pattern pattern{run};
  for (const auto& level : levels) {
    auto* inner = pattern.loops.empty() ? nullptr : &pattern.loops.back();
    if (!inner && level.source_stride == pattern.run && level.target_stride == pattern.run)
      pattern.run *= level.count;
    else if (inner && continues(inner->source_stride, inner->count, level.source_stride) &&
             continues(inner->target_stride, inner->count, level.target_stride))
      inner->count *= level.count;
    else
      pattern.loops.push_back(level);
  }
  std::reverse(pattern.loops.begin(), pattern.loops.end());
  return pattern;
}

} // namespace

copy_pattern copy_pattern::between(const geometry& source, const geometry& target) {
  if (source.elements() == 0)
    return {};
  auto element = size_of(source.type);
  std::vector<copy_loop> levels;
  for (size_t i = 0; i < source.shape.size(); ++i)
    if (source.shape[i] > 1)
      levels.push_back({source.shape[i], source.strides[i] * element, target.strides[i] * element});
  // Walking the target in address order finds the long runs of two equally transposed tensors.
  std::sort(levels.begin(), levels.end(), [](const copy_loop& a, const copy_loop& b) {
    return std::abs(a.target_stride) < std::abs(b.target_stride);
  });
  return merged(element, levels);
}

int64_t copy_pattern::runs() const {
  int64_t count = run > 0 ? 1 : 0;
  for (const auto& loop : loops)
    count *= loop.count;
  return count;
}

copy_pattern copy_pattern::reversed() const {
  auto result = *this;
  for (auto& loop : result.loops)
    std::swap(loop.source_stride, loop.target_stride);
  return result;
}

copy_pattern copy_pattern::packed() const {
  std::vector<copy_loop> levels{loops.rbegin(), loops.rend()};
  auto stride = run;
  for (auto& level : levels) {
    level.target_stride = stride;
    stride *= level.count;
  }
  return merged(run, levels);
}

run_cursor::run_cursor(const copy_pattern& pattern, byte_range range)
    : pattern_(&pattern), remaining_(range.size()) {
  if (done())
    return;
  within_ = range.begin % pattern.run;
  auto start = locate_run(pattern.loops.data(), std::ssize(pattern.loops),
                          range.begin / pattern.run, index_.data());
  source_ = start.source;
  target_ = start.target;
}

} // namespace shardwire
