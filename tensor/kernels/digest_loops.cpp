#include "shardwire/tensor/kernels/digest_loops.hpp"

#include <cstdlib>
#include <utility>

namespace shardwire {
namespace {

bool loop_continues(const copy_loop& inner, const copy_loop& outer) {
  int64_t bytes = 0;
  int64_t positions = 0;
  return !__builtin_mul_overflow(inner.source_stride, inner.count, &bytes) &&
         !__builtin_mul_overflow(inner.target_stride, inner.count, &positions) &&
         bytes == outer.source_stride && positions == outer.target_stride;
}

/// Makes every loop's `stride` positive, and puts the largest first.
void sort_loops(digest_loops& nest, int64_t copy_loop::*stride) {
  for (int64_t level = 0; level < nest.depth; ++level) {
    if (auto& loop = nest.loops[level]; loop.*stride < 0) {
      nest.data += (loop.count - 1) * loop.source_stride;
      nest.first += (loop.count - 1) * loop.target_stride;
      loop = {loop.count, -loop.source_stride, -loop.target_stride};
    }
    for (auto at = level; at > 0 && nest.loops[at - 1].*stride < nest.loops[at].*stride; --at)
      std::swap(nest.loops[at - 1], nest.loops[at]);
  }
}

} // namespace

void digest_loops::assign(const digest_part& part, order wanted) {
  const auto& layout = part.memory.geometry;
  auto size = size_of(layout.type);
  grid = sample_grid::of(part.samples, layout.elements(), size_of(part.type));
  depth = 0;
  if (grid.elements == 0)
    return;
  data = part.memory.base + layout.offset * size;
  first = part.first;
  for (size_t i = 0; i < layout.shape.size(); ++i)
    if (layout.shape[i] > 1)
      loops[depth++] = {layout.shape[i], layout.strides[i] * size, part.steps[i]};
  if (depth == 0)
    loops[depth++] = {1, size, 1};
  if (grid.samples == 0)
    sort_loops(*this, wanted == order::by_position ? &copy_loop::target_stride
                                                   : &copy_loop::source_stride);
  auto unmerged = std::exchange(depth, 1);
  for (int64_t level = 1; level < unmerged; ++level) {
    auto inner = loops[level];
    if (loop_continues(inner, innermost()))
      inner.count *= loops[--depth].count;
    loops[depth++] = inner;
  }
}

} // namespace shardwire
