#include "shardwire/tensor/core/view.hpp"

#include <algorithm>
#include <cstdlib>

#include "shardwire/base/fail.hpp"

namespace shardwire {

view view::dense(void* data, dtype type, dims shape, std::shared_ptr<void> owner) {
  return {static_cast<std::byte*>(data), geometry::dense(type, std::move(shape)), std::move(owner)};
}

expected<view> view::allocate(dtype type, dims shape) {
  SHARDWIRE_TRY(size, byte_count(type, shape));
  void* data = std::calloc(std::max<size_t>(size, 1), 1);
  if (data == nullptr)
    return fail(errc::limit,
                "out of memory for a tensor of {} bytes; free some, or make it smaller", size);
  return dense(data, type, std::move(shape), std::shared_ptr<void>{data, std::free});
}

expected<view> view::slice(size_t dimension, int64_t start, int64_t stop, int64_t step) const {
  SHARDWIRE_TRY(part, geometry.slice(dimension, start, stop, step));
  return with(std::move(part));
}

expected<view> view::block(const dims& first, const dims& size) const {
  SHARDWIRE_TRY(part, geometry.block(first, size));
  return with(std::move(part));
}

expected<view> view::transpose(size_t first, size_t second) const {
  SHARDWIRE_TRY(turned, geometry.transpose(first, second));
  return with(std::move(turned));
}

expected<byte_range> check_readable(const view& tensor) {
  SHARDWIRE_TRY(hull, tensor.geometry.hull());
  if (tensor.base == nullptr && hull.size() > 0)
    return fail(errc::invalid_argument, "a view of shape {} has no memory; set its base address",
                to_string(tensor.geometry.shape));
  return hull;
}

expected<byte_range> check_writable(const view& tensor) {
  SHARDWIRE_TRY(hull, check_readable(tensor));
  if (tensor.geometry.may_overlap_itself())
    return fail(errc::invalid_argument,
                "a destination of shape {} with strides {} overlaps itself; use a dense tensor",
                to_string(tensor.geometry.shape), to_string(tensor.geometry.strides));
  return hull;
}

expected<byte_range> check_source(const view& tensor) {
  if (tensor.device.kind != device_kind::cpu)
    return fail(errc::unavailable,
                "this takes host memory, and the tensor is on a GPU; copy it to the host with "
                "runtime.convert");
  return check_readable(tensor);
}

expected<byte_range> check_target(const view& tensor) {
  SHARDWIRE_CHECK(check_source(tensor));
  return check_writable(tensor);
}

} // namespace shardwire
