#include "shardwire/tensor/core/slabs.hpp"

#include <algorithm>
#include <utility>

namespace shardwire {

slab_grid::slab_grid(dims shape, int64_t most_elements)
    : shape_(std::move(shape)), steps_(shape_.size()), counts_(shape_.size()) {
  for (auto i = shape_.size(); i-- > 0;) {
    auto longest = std::max<int64_t>(most_elements, 1);
    counts_[i] = (shape_[i] + longest - 1) / longest;
    steps_[i] = (shape_[i] + counts_[i] - 1) / counts_[i];
    most_elements /= shape_[i];
  }
}

box slab_grid::at(int64_t number) const {
  box slab{index_at(counts_, number), steps_};
  for (size_t i = 0; i < shape_.size(); ++i) {
    slab.offset[i] *= steps_[i];
    slab.shape[i] = std::min(steps_[i], shape_[i] - slab.offset[i]);
  }
  return slab;
}

dims slab_grid::overlapping(const box& region) const {
  dims numbers{0};
  for (size_t i = 0; i < shape_.size(); ++i) {
    auto last = (region.offset[i] + region.shape[i] - 1) / steps_[i];
    for (auto outer : std::exchange(numbers, {}))
      for (auto step = region.offset[i] / steps_[i]; step <= last; ++step)
        numbers.push_back(outer * counts_[i] + step);
  }
  return numbers;
}

dims index_at(const dims& shape, int64_t place) {
  dims index(shape.size());
  for (auto i = shape.size(); i-- > 0; place /= shape[i])
    index[i] = place % shape[i];
  return index;
}

box relative_to(box part, const box& whole) {
  for (size_t i = 0; i < part.offset.size(); ++i)
    part.offset[i] -= whole.offset[i];
  return part;
}

} // namespace shardwire
