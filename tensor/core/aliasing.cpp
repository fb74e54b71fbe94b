#include "shardwire/tensor/core/aliasing.hpp"

#include <algorithm>
#include <vector>

namespace shardwire {
namespace {

/// Bytes repeated at a stride. The innermost level has a stride of 1.
struct level {
  int64_t count = 0;
  int64_t stride = 0;
  int64_t extent = 0; ///< From the first byte to the end of the last repetition.
};

/// The bytes of a view, whatever their order.
struct footprint {
  size_t index = 0;
  int64_t begin = 0;
  std::vector<level> levels; ///< Innermost first.

  int64_t end() const { return begin + levels.back().extent; }
};

footprint footprint_of(const view& tensor, size_t index) {
  const auto& layout = tensor.geometry;
  auto size = size_of(layout.type);
  std::vector<level> steps;
  for (size_t i = 0; i < layout.shape.size(); ++i)
    if (layout.shape[i] > 1)
      steps.push_back({layout.shape[i], std::abs(layout.strides[i]) * size});
  std::sort(steps.begin(), steps.end(), [](auto& a, auto& b) { return a.stride < b.stride; });
  footprint result{
      index, reinterpret_cast<intptr_t>(tensor.base) + layout.hull()->begin, {{size, 1, size}}};
  for (auto step : steps) {
    auto& inner = result.levels.back();
    step.extent = inner.extent + (step.count - 1) * step.stride;
    if (step.stride == inner.count * inner.stride)
      inner = {inner.count * step.count, inner.stride, step.extent};
    else
      result.levels.push_back(step);
  }
  return result;
}

int64_t floor_divide(int64_t value, int64_t divisor) {
  return value / divisor - (value % divisor < 0 ? 1 : 0);
}

/// Whether `a` at 0 shares a byte with `b` at `shift`.
bool meet(std::span<const level> a, std::span<const level> b, int64_t shift) {
  if (shift >= a.back().extent || -shift >= b.back().extent)
    return false;
  if (a.size() == 1 && b.size() == 1)
    return true;
  if (a.back().stride < b.back().stride)
    return meet(b, a, -shift);
  auto [count, stride, extent] = a.back();
  a = a.first(a.size() - 1);
  int64_t lowest = 0;
  // With equal strides only the difference between the two indices matters.
  if (b.back().stride == stride) {
    lowest = 1 - b.back().count;
    b = b.first(b.size() - 1);
  }
  auto last = std::min(count - 1, floor_divide(shift + b.back().extent - 1, stride));
  for (auto i = std::max(lowest, floor_divide(shift - a.back().extent, stride) + 1); i <= last; ++i)
    if (meet(a, b, shift - i * stride))
      return true;
  return false;
}

} // namespace

std::optional<std::pair<size_t, size_t>> find_overlap(std::span<const view> tensors) {
  std::vector<footprint> all;
  for (size_t i = 0; i < tensors.size(); ++i)
    if (tensors[i].geometry.elements() > 0)
      all.push_back(footprint_of(tensors[i], i));
  std::sort(all.begin(), all.end(), [](auto& a, auto& b) { return a.begin < b.begin; });
  for (auto first = all.begin(); first != all.end(); ++first)
    for (auto other = first + 1; other != all.end() && other->begin < first->end(); ++other)
      if (meet(first->levels, other->levels, other->begin - first->begin))
        return std::minmax(first->index, other->index);
  return std::nullopt;
}

} // namespace shardwire
