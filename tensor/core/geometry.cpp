#include "shardwire/tensor/core/geometry.hpp"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include <fmt/ranges.h>

#include "shardwire/base/fail.hpp"

namespace shardwire {
namespace {

unexpected no_such_dimension(size_t dimension, const dims& shape) {
  return fail(errc::invalid_argument, "shape {} has no dimension {}; dimensions count from 0",
              to_string(shape), dimension);
}

} // namespace

std::string to_string(const dims& values) {
  return fmt::format("[{}]", fmt::join(values, ", "));
}

int64_t element_count(const dims& shape) {
  int64_t count = 1;
  for (auto size : shape)
    count *= size;
  return count;
}

expected<int64_t> byte_count(dtype type, const dims& shape) {
  if (shape.size() > max_dimensions)
    return fail(errc::invalid_argument,
                "a tensor has {} dimensions and the limit is {}; reshape it to fewer dimensions",
                shape.size(), max_dimensions);
  // Sizes of 0 count as 1 here, so that the strides of an empty tensor cannot overflow either.
  int64_t bound = size_of(type);
  for (auto size : shape) {
    if (size < 0)
      return fail(errc::invalid_argument, "shape {} has a negative size; use sizes from 0 up",
                  to_string(shape));
    if (__builtin_mul_overflow(bound, std::max<int64_t>(size, 1), &bound))
      return fail(errc::invalid_argument, "shape {} is too large to address; check its sizes",
                  to_string(shape));
  }
  return element_count(shape) * size_of(type);
}

geometry geometry::dense(dtype type, dims shape) {
  dims strides(shape.size());
  uint64_t stride = 1; // Unsigned, so that a shape that `hull` will refuse only wraps.
  for (size_t i = shape.size(); i-- > 0;) {
    strides[i] = static_cast<int64_t>(stride);
    stride *= static_cast<uint64_t>(std::max<int64_t>(shape[i], 1));
  }
  return {type, std::move(shape), std::move(strides)};
}

bool geometry::is_dense() const {
  if (elements() == 0)
    return true;
  int64_t stride = 1;
  for (size_t i = shape.size(); i-- > 0;) {
    if (shape[i] != 1 && strides[i] != stride)
      return false;
    stride *= shape[i];
  }
  return true;
}

expected<byte_range> geometry::hull() const {
  if (strides.size() != shape.size())
    return fail(errc::invalid_argument, "shape {} has strides {}; give one stride per dimension",
                to_string(shape), to_string(strides));
  SHARDWIRE_TRY(size, byte_count(type, shape));
  if (size == 0)
    return byte_range{};
  byte_range range{offset, offset};
  bool overflow = __builtin_add_overflow(range.end, 1, &range.end);
  for (size_t i = 0; i < shape.size(); ++i) {
    int64_t reach = 0;
    overflow |= __builtin_mul_overflow(shape[i] - 1, strides[i], &reach);
    auto& side = reach < 0 ? range.begin : range.end;
    overflow |= __builtin_add_overflow(side, reach, &side);
  }
  overflow |= __builtin_mul_overflow(range.begin, size_of(type), &range.begin);
  overflow |= __builtin_mul_overflow(range.end, size_of(type), &range.end);
  overflow |= __builtin_sub_overflow(range.end, range.begin, &size);
  if (overflow)
    return fail(errc::invalid_argument,
                "shape {} with strides {} is too large to address; check both", to_string(shape),
                to_string(strides));
  return range;
}

bool geometry::may_overlap_itself() const {
  if (is_dense())
    return false;
  std::vector<std::pair<int64_t, int64_t>> steps;
  for (size_t i = 0; i < shape.size(); ++i)
    if (shape[i] > 1)
      steps.emplace_back(std::abs(strides[i]), shape[i]);
  std::sort(steps.begin(), steps.end());
  int64_t span = 1;
  for (auto [stride, size] : steps) {
    if (stride < span)
      return true;
    span += stride * (size - 1);
  }
  return false;
}

expected<geometry> geometry::slice(size_t dimension, int64_t start, int64_t stop,
                                   int64_t step) const {
  if (dimension >= shape.size())
    return no_such_dimension(dimension, shape);
  auto size = shape[dimension];
  bool forward = step > 0 && 0 <= start && start <= stop && stop <= size;
  bool backward = step < 0 && -1 <= stop && stop <= start && start < size;
  if (!forward && !backward)
    return fail(errc::invalid_argument,
                "slice {}:{}:{} does not fit dimension {} of shape {}; keep its bounds inside, and "
                "in the order of its step",
                start, stop, step, dimension, to_string(shape));
  auto count = start == stop ? 0 : (stop - start + (forward ? -1 : 1)) / step + 1;
  auto result = *this;
  result.shape[dimension] = count;
  if (result.elements() > 0) {
    result.offset += start * strides[dimension];
    if (count > 1)
      result.strides[dimension] *= step;
  }
  return result;
}

expected<geometry> geometry::block(const dims& first, const dims& size) const {
  bool fits = first.size() == shape.size() && size.size() == shape.size();
  for (size_t i = 0; fits && i < shape.size(); ++i)
    fits = first[i] >= 0 && size[i] >= 0 && size[i] <= shape[i] - first[i];
  if (!fits)
    return fail(errc::invalid_argument,
                "a block of shape {} at {} does not fit shape {}; keep it inside", to_string(size),
                to_string(first), to_string(shape));
  geometry result{type, size, strides, offset};
  if (result.elements() > 0)
    for (size_t i = 0; i < shape.size(); ++i)
      result.offset += first[i] * strides[i];
  return result;
}

expected<geometry> geometry::transpose(size_t first, size_t second) const {
  if (auto last = std::max(first, second); last >= shape.size())
    return no_such_dimension(last, shape);
  auto result = *this;
  std::swap(result.shape[first], result.shape[second]);
  std::swap(result.strides[first], result.strides[second]);
  return result;
}

} // namespace shardwire
