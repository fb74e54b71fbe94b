// Memory that crosses by DLPack or the buffer protocol, with no copy.

#include <nanobind/ndarray.h>

#include <fmt/format.h>

#include "objects.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/tensor/core/aliasing.hpp"
#include "shardwire/tensor/kernels/copy.hpp"
#include "shardwire/transport/shm/shareable.hpp"
#include "storage_holds.hpp"

namespace shardwire::python {
namespace {

/// DLPack's numbers.
enum dlpack_device : uint8_t { cpu = 1, gpu = 2, pinned = 3, managed = 13 };

constexpr auto dlpack_types = std::to_array<std::pair<dtype, nb::dlpack::dtype>>({
    {dtype::i8, {0, 8, 1}},       {dtype::i16, {0, 16, 1}},
    {dtype::i32, {0, 32, 1}},     {dtype::i64, {0, 64, 1}},
    {dtype::u8, {1, 8, 1}},       {dtype::u16, {1, 16, 1}},
    {dtype::u32, {1, 32, 1}},     {dtype::u64, {1, 64, 1}},
    {dtype::f16, {2, 16, 1}},     {dtype::f32, {2, 32, 1}},
    {dtype::f64, {2, 64, 1}},     {dtype::bf16, {4, 16, 1}},
    {dtype::c64, {5, 64, 1}},     {dtype::boolean, {6, 8, 1}},
    {dtype::f8_e4m3, {10, 8, 1}}, {dtype::f8_e4m3fnuz, {11, 8, 1}},
    {dtype::f8_e5m2, {12, 8, 1}}, {dtype::f8_e5m2fnuz, {13, 8, 1}},
    {dtype::f8_e8m0, {14, 8, 1}}, {dtype::f4_x2, {17, 4, 2}},
});

dtype dtype_of(nb::dlpack::dtype given) {
  for (const auto& [type, code] : dlpack_types)
    if (code == given)
      return type;
  throw nb::type_error(
      fmt::format(
          "its elements (DLPack code {}, {} bits) have a dtype that Shardwire does not support; "
          "view the tensor as a dtype that safetensors supports, such as uint8",
          given.code, given.bits)
          .c_str());
}

nb::dlpack::dtype dlpack_type_of(dtype given) {
  for (const auto& [type, code] : dlpack_types)
    if (type == given)
      return code;
  raise(make_failure(errc::invalid_argument, "DLPack has no {}; use uint8", to_string(given)));
}

device device_of(int type, int index) {
  if (type == gpu || type == managed)
    return {device_kind::cuda, index};
  if (type != cpu && type != pinned)
    raise(make_failure(errc::invalid_argument,
                       "it is on DLPack device {}; move it to the CPU or an NVIDIA GPU", type));
  return {};
}

template <class... Traits>
std::optional<tensor_object> import_as(nb::handle source) {
  auto array = std::make_shared<nb::ndarray<Traits...>>();
  if (!nb::try_cast(source, *array, false))
    return std::nullopt;
  geometry layout{dtype_of(array->dtype()),
                  {array->shape_ptr(), array->shape_ptr() + array->ndim()},
                  {array->stride_ptr(), array->stride_ptr() + array->ndim()}};
  auto* first = const_cast<std::byte*>(static_cast<const std::byte*>(array->data()));
  auto where = device_of(array->device_type(), array->device_id());
  view memory{first, std::move(layout), with_release_under_gil(array), where};
  or_raise(check_readable(memory));
  return tensor_object{{std::move(memory), sizeof...(Traits) > 0}};
}

tensor_object borrow_any(nb::handle source) {
  if (auto made = import_as<>(source))
    return std::move(*made);
  if (auto made = import_as<nb::ro>(source))
    return std::move(*made);
  throw nb::type_error(
      "its elements are not plain numbers in this machine's byte order, at whole strides; "
      "convert it first");
}

/// A PyTorch tensor, from what Python says about it, which is far quicker than DLPack. It gives
/// nothing if the tensor reaches beyond its storage.
std::optional<tensor_object> borrow_from_storage(nb::object storage, uintptr_t address,
                                                 int64_t storage_bytes, int type, dims shape,
                                                 dims strides, int64_t offset, int gpu_index) {
  geometry layout{static_cast<dtype>(type), std::move(shape), std::move(strides)};
  auto first = offset * size_of(layout.type);
  if (layout.elements() > 0 && first + or_raise(layout.hull()).end > storage_bytes)
    return std::nullopt;
  view memory{address != 0 ? reinterpret_cast<std::byte*>(address + first) : nullptr,
              std::move(layout),
              with_release_under_gil(std::make_shared<nb::object>(std::move(storage))),
              gpu_index < 0 ? device{} : device{device_kind::cuda, gpu_index}};
  or_raise(check_readable(memory));
  return tensor_object{{std::move(memory)}};
}

/// In shareable host memory, for a `gpu_index` of -1.
tensor_object allocate(const std::string& type_name, const dims& shape, int gpu_index) {
  auto type = or_raise(parse_dtype(type_name));
  return tensor_object{{or_raise(without_gil([&] {
    return gpu_index < 0 ? allocate_shareable(type, shape)
                         : allocate_on_gpu(gpu_index, type, shape);
  }))}};
}

/// The array keeps `self`.
auto lend(nb::handle self, const geometry& layout) {
  const auto& memory = nb::cast<const tensor_object&>(self)->memory;
  std::vector<size_t> shape(layout.shape.begin(), layout.shape.end());
  return nb::ndarray<nb::array_api>{memory.data(),
                                    shape.size(),
                                    shape.data(),
                                    self,
                                    layout.strides.data(),
                                    dlpack_type_of(layout.type),
                                    memory.device == device{} ? cpu : gpu,
                                    memory.device.index};
}

nb::bytes row_major_bytes(const tensor_object& self) {
  const auto& layout = self->memory.geometry;
  nb::bytes made{nullptr, static_cast<size_t>(layout.bytes())};
  or_raise(copy(self->memory,
                view::dense(const_cast<char*>(made.c_str()), layout.type, layout.shape, {})));
  return made;
}

tensor_object from_row_major_bytes(const std::string& type, const dims& shape,
                                   const nb::bytes& bytes) {
  auto made = or_raise(view::allocate(or_raise(parse_dtype(type)), shape));
  if (made.geometry.bytes() != static_cast<int64_t>(bytes.size()))
    raise({errc::protocol,
           "a tensor in a message has the wrong size; run the same release of Shardwire in every "
           "process"});
  std::memcpy(made.data(), bytes.data(), bytes.size());
  return tensor_object{{std::move(made)}};
}

/// The same tensor. `extra` lives for as long as anything uses its memory.
tensor_object with_extra_owner(const tensor_object& self, nb::object extra) {
  auto made = *self;
  made.memory.owner =
      with_release_under_gil(std::make_shared<std::pair<std::shared_ptr<void>, nb::object>>(
          self->memory.owner, std::move(extra)));
  return tensor_object{std::move(made)};
}

bool overlap(const tensor_object& first, const tensor_object& second) {
  std::array both{first->memory, second->memory};
  return !check_writable(both[0]) || !check_writable(both[1]) || find_overlap(both);
}

} // namespace

const view& writable(const tensor_object& tensor) {
  if (tensor->is_read_only)
    raise({errc::invalid_argument, "the memory is read-only; use a tensor that can be written"});
  return tensor->memory;
}

void bind_tensors(nb::module_& core) {
  using self_type = const tensor_object&;
  bind_storage_holds(core);
  bind_watches(core);
  nb::class_<tensor_object>(core, "Tensor")
      .def_static("borrow", borrow_any)
      .def_static("of_storage", borrow_from_storage)
      .def_static("allocate", allocate)
      .def_prop_ro("shape", [](self_type self) { return self->memory.geometry.shape; })
      .def_prop_ro(
          "dtype",
          [](self_type self) { return to_text(traits_of(self->memory.geometry.type).torch_name); })
      .def_prop_ro("nbytes", [](self_type self) { return self->memory.geometry.bytes(); })
      .def_prop_ro("gpu",
                   [](self_type self) {
                     auto where = self->memory.device;
                     return where == device{} ? std::nullopt : std::optional{where.index};
                   })
      .def("lend",
           [](nb::handle self) { return lend(self, nb::cast<self_type>(self)->memory.geometry); })
      .def("lend_bytes",
           [](nb::handle self) {
             return lend(
                 self,
                 geometry::dense(dtype::u8, {nb::cast<self_type>(self)->memory.geometry.bytes()}));
           })
      .def_prop_ro("place",
                   [](self_type self) {
                     const auto& layout = self->memory.geometry;
                     return nb::make_tuple(reinterpret_cast<uintptr_t>(self->memory.data()),
                                           layout.shape, layout.strides,
                                           static_cast<int>(layout.type));
                   })
      .def("keeping", with_extra_owner)
      .def("check_writable", [](self_type self) { writable(self); })
      .def_static("from_bytes", from_row_major_bytes)
      .def("to_bytes", row_major_bytes)
      .def("overlaps", overlap);
  core.def("dtype_number", [](const std::string& name) {
    auto type = parse_dtype(name);
    return type ? std::optional{static_cast<int>(*type)} : std::nullopt;
  });
  core.def("has_dtype", [](const std::string& name) { return parse_dtype(name).has_value(); });
  core.def("dtype_name", [](const std::string& any) {
    return to_text(traits_of(or_raise(parse_dtype(any))).torch_name);
  });
}

} // namespace shardwire::python
