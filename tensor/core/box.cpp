#include "shardwire/tensor/core/box.hpp"

#include <algorithm>
#include <utility>

#include <fmt/core.h>

namespace shardwire {
namespace {

int64_t end_of(const box& region, size_t dimension) {
  return region.offset[dimension] + region.shape[dimension];
}

} // namespace

bool box::fits(const dims& tensor_shape) const {
  if (offset.size() != tensor_shape.size() || shape.size() != tensor_shape.size())
    return false;
  for (size_t i = 0; i < shape.size(); ++i)
    if (offset[i] < 0 || shape[i] < 0 || offset[i] > tensor_shape[i] ||
        shape[i] > tensor_shape[i] - offset[i])
      return false;
  return true;
}

std::string to_string(const box& region) {
  std::string text;
  for (size_t i = 0; i < region.shape.size(); ++i)
    text += fmt::format("{}{}:{}", i > 0 ? ", " : "", region.offset[i], end_of(region, i));
  return "[" + text + "]";
}

bool overlap(const box& left, const box& right) {
  for (size_t i = 0; i < left.shape.size(); ++i)
    if (std::max(left.offset[i], right.offset[i]) >= std::min(end_of(left, i), end_of(right, i)))
      return false;
  return true;
}

box intersect(const box& left, const box& right) {
  auto common = left;
  for (size_t i = 0; i < left.shape.size(); ++i) {
    common.offset[i] = std::max(left.offset[i], right.offset[i]);
    common.shape[i] = std::min(end_of(left, i), end_of(right, i)) - common.offset[i];
  }
  return common;
}

void append_difference(box whole, const box& part, std::vector<box>& result) {
  for (size_t i = 0; i < whole.shape.size(); ++i) {
    auto append_slab = [&](int64_t begin, int64_t end) {
      if (begin == end)
        return;
      auto& slab = result.emplace_back(whole);
      slab.offset[i] = begin;
      slab.shape[i] = end - begin;
    };
    append_slab(whole.offset[i], part.offset[i]);
    append_slab(end_of(part, i), end_of(whole, i));
    whole.offset[i] = part.offset[i];
    whole.shape[i] = part.shape[i];
  }
}

std::vector<box> difference(const box& whole, const std::vector<box>& parts) {
  std::vector rest{whole};
  for (const auto& part : parts)
    for (auto& one : std::exchange(rest, {})) {
      if (overlap(one, part))
        append_difference(one, intersect(one, part), rest);
      else
        rest.push_back(std::move(one));
    }
  return rest;
}

} // namespace shardwire
