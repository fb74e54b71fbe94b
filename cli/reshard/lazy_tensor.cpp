#include "shardwire/cli/reshard/lazy_tensor.hpp"

#include <algorithm>

#include "shardwire/base/fail.hpp"
#include "shardwire/cli/reshard/reference_cast.hpp"
#include "shardwire/tensor/kernels/cast.hpp"

namespace shardwire {
namespace {

/// Reading this many bytes in vain costs about as much as one more system call.
constexpr int64_t short_row_bytes = 4096;

dims dense_steps(dtype type, const dims& shape) {
  dims steps(shape.size(), size_of(type));
  for (auto i = shape.size(); i-- > 1;)
    steps[i - 1] = steps[i] * shape[i];
  return steps;
}

/// Cuts a box that is not empty into blocks of at most `most` elements, in row-major order.
expected<void> for_each_block(box region, int64_t most,
                              const std::function<expected<void>(const box&)>& visit) {
  if (region.elements() <= most)
    return visit(region);
  size_t dim = 0;
  while (region.shape[dim] == 1)
    ++dim;
  auto step = std::max<int64_t>(most / (region.elements() / region.shape[dim]), 1);
  for (auto end = region.offset[dim] + region.shape[dim]; region.offset[dim] < end;
       region.offset[dim] += step) {
    region.shape[dim] = std::min(step, end - region.offset[dim]);
    SHARDWIRE_CHECK(for_each_block(region, most, visit));
  }
  return {};
}

/// Widens a box so that fewer runs of the file make it up.
box with_short_rows_whole(box region, const tensor_info& tensor) {
  size_t first_loop = 0;
  while (first_loop < region.shape.size() && region.shape[first_loop] == 1)
    ++first_loop;
  auto bytes = size_of(tensor.type);
  for (auto i = tensor.shape.size();
       i-- > first_loop + 1 && (bytes *= tensor.shape[i]) <= short_row_bytes;) {
    region.offset[i] = 0;
    region.shape[i] = tensor.shape[i];
  }
  return region;
}

/// How many bytes `index` lies after `origin`.
int64_t bytes_between(const dims& origin, const dims& index, const dims& steps) {
  int64_t bytes = 0;
  for (size_t i = 0; i < steps.size(); ++i)
    bytes += (index[i] - origin[i]) * steps[i];
  return bytes;
}

expected<void> fill_from_file(const checkpoint_tensor& stored, dtype type, const box& region,
                              std::byte* target, const dims& steps) {
  auto to_read = with_short_rows_whole(region, stored);
  if (type == stored.type && to_read == region && steps == dense_steps(type, region.shape))
    return stored.read(region, view::dense(target, type, region.shape, nullptr));
  auto size = size_of(stored.type);
  auto most = std::min(to_read.elements(), lazy_tensor::usual_block_bytes / size);
  std::vector<std::byte> scratch(most * size);
  return for_each_block(to_read, most, [&](const box& block) -> expected<void> {
    SHARDWIRE_CHECK(
        stored.read(block, view::dense(scratch.data(), stored.type, block.shape, nullptr)));
    auto [first, shape] = intersect(block, region);
    auto scratch_steps = dense_steps(stored.type, block.shape);
    auto overflow = reference_cast(
        shape,
        {stored.type, &scratch[bytes_between(block.offset, first, scratch_steps)], scratch_steps},
        {type, target + bytes_between(region.offset, first, steps), steps});
    if (overflow)
      return unexpected{layout_overflow_error(*overflow, stored.type, type, stored.name)};
    return {};
  });
}

} // namespace

lazy_tensor::lazy_tensor(dtype type, dims shape, filler fill)
    : type_(type), shape_(std::move(shape)), fill_(std::make_shared<filler>(std::move(fill))) {}

lazy_tensor::lazy_tensor(const checkpoint_tensor& stored, dtype type)
    : lazy_tensor(type, stored.shape,
                  [&stored, type](const box& region, std::byte* target, const dims& steps) {
                    return fill_from_file(stored, type, region, target, steps);
                  }) {}

lazy_tensor lazy_tensor::cat(std::vector<lazy_tensor> parts, size_t dim) {
  if (parts.size() == 1)
    return parts.front();
  auto type = parts.front().type_;
  auto shape = parts.front().shape_;
  dims starts{0};
  for (const auto& part : parts)
    starts.push_back(starts.back() + part.shape_[dim]);
  shape[dim] = starts.back();
  return {type, shape,
          [parts = std::move(parts), starts, dim](box region, std::byte* target,
                                                  const dims& steps) -> expected<void> {
            auto end = region.offset[dim] + region.shape[dim];
            for (auto at = region.offset[dim]; at < end; at += region.shape[dim]) {
              auto i = std::upper_bound(starts.begin(), starts.end(), at) - starts.begin() - 1;
              region.offset[dim] = at - starts[i];
              region.shape[dim] = std::min(end, starts[i + 1]) - at;
              SHARDWIRE_CHECK((*parts[i].fill_)(region, target, steps));
              target += region.shape[dim] * steps[dim];
            }
            return {};
          }};
}

lazy_tensor lazy_tensor::stack(std::vector<lazy_tensor> layers) {
  for (auto& layer : layers) {
    auto shape = layer.shape_;
    shape.insert(shape.begin(), 1);
    layer = {layer.type_, shape, [fill = layer.fill_](box region, std::byte* target, dims steps) {
               for (auto* values : {&region.offset, &region.shape, &steps})
                 values->erase(values->begin());
               return (*fill)(std::move(region), target, std::move(steps));
             }};
  }
  return cat(std::move(layers), 0);
}

lazy_tensor lazy_tensor::narrow(size_t dim, int64_t start, int64_t length) const {
  if (length == shape_[dim])
    return *this;
  auto shape = shape_;
  shape[dim] = length;
  return {type_, shape, [fill = fill_, dim, start](box region, std::byte* target, dims steps) {
            region.offset[dim] += start;
            return (*fill)(std::move(region), target, std::move(steps));
          }};
}

lazy_tensor lazy_tensor::chunk(size_t dim, int64_t chunks, int64_t which) const {
  auto size = shape_[dim];
  auto usual = size == 0 ? 0 : (size - 1) / chunks + 1;
  auto start = std::min(size, usual * which);
  return narrow(dim, start, std::min(usual, size - start));
}

lazy_tensor lazy_tensor::transpose(size_t first, size_t second) const {
  auto shape = shape_;
  std::swap(shape[first], shape[second]);
  return {type_, shape, [fill = fill_, first, second](box region, std::byte* target, dims steps) {
            for (auto* values : {&region.offset, &region.shape, &steps})
              std::swap((*values)[first], (*values)[second]);
            return (*fill)(std::move(region), target, std::move(steps));
          }};
}

expected<void> lazy_tensor::read_blocks(int64_t block_bytes, const block_reader& reader) const {
  if (std::count(shape_.begin(), shape_.end(), 0) > 0)
    return {};
  auto size = size_of(type_);
  auto most = std::min(element_count(shape_), block_bytes / size);
  std::vector<std::byte> bytes(most * size);
  return for_each_block(box::whole(shape_), most, [&](const box& block) -> expected<void> {
    SHARDWIRE_CHECK((*fill_)(block, bytes.data(), dense_steps(type_, block.shape)));
    return reader(std::span{bytes}.first(block.elements() * size));
  });
}

} // namespace shardwire
