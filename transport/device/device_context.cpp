#include "shardwire/transport/device/device_context.hpp"

#include <map>

#include "shardwire/base/fail.hpp"
#include "shardwire/transport/cuda/lookups.hpp"
#include "shardwire/transport/cuda/work.hpp"
#include "shardwire/transport/shm/shareable_segment.hpp"

namespace shardwire {

expected<device_context> device_context::of(const view& tensor) {
  SHARDWIRE_TRY(gpu, cuda::context_of(tensor));
  return device_context{gpu};
}

expected<device_context> device_context::of(device where) {
  SHARDWIRE_TRY(gpu,
                where.kind == device_kind::cuda ? cuda::primary_context(where.index) : nullptr);
  return device_context{gpu};
}

expected<std::vector<device_context>> device_context::gpus_of(std::span<const view> tensors) {
  SHARDWIRE_TRY(gpus, cuda::contexts_of(tensors));
  return std::vector<device_context>(gpus.begin(), gpus.end());
}

expected<device_context> device_context::beside(std::span<const view> tensors) {
  for (const auto& one : tensors)
    if (auto home = of(one); !home || !home->is_host())
      return home;
  return device_context{};
}

expected<void> device_context::make_current() const {
  return is_host() ? expected<void>{} : cuda::make_current(gpu_);
}

void device_context::prepare() const {
  if (!is_host())
    cuda::load_kernels(gpu_);
}

expected<view> device_context::allocate(int64_t bytes) const {
  if (!is_host())
    return cuda::allocate(gpu_, bytes);
  SHARDWIRE_TRY(segment, shareable_segment::create(std::max<int64_t>(bytes, 1)));
  return view::dense(segment->base(), dtype::u8, {bytes}, segment);
}

future<pinned_memory> device_context::allocate_on_host(int64_t bytes) const {
  if (!is_host())
    return cuda::allocate_pinned(gpu_, bytes);
  return future<pinned_memory>::of(
      allocate(bytes).map([](const view& block) { return pinned_memory{block}; }));
}

future<void> device_context::copy_to_host(const view& tensor, const pinned_memory& block,
                                          int64_t position) const {
  view target{block.on_device + position,
              geometry::dense(tensor.geometry.type, tensor.geometry.shape)};
  return cuda::run_copies({cuda::device_copy::between(gpu_, tensor, target)}, cuda::lane::to_host);
}

void device_context::after_pending_frees(const std::function<void()>& next) const {
  is_host() ? next() : cuda::after_pending_frees(next);
}

view with_deferred_release(view tensor) {
  return cuda::with_deferred_release(std::move(tensor));
}

future<void> work_queued_on(gpu_stream stream, std::span<const device_context> devices) {
  std::vector<cuda::context> gpus;
  for (auto one : devices)
    if (!one.is_host())
      gpus.push_back(one.gpu_);
  return cuda::work_queued_on(stream, gpus);
}

future<void> work_queued_on(gpu_stream stream, std::span<const view> tensors) {
  return cuda::work_queued_on(stream, tensors);
}

int64_t aligned_for_any_dtype(int64_t bytes) {
  constexpr int64_t step = 3 * 64; // An F6 element has three bytes.
  return (bytes + step - 1) / step * step;
}

expected<std::vector<view>> allocate_beside(const std::vector<view>& models, const dims& sizes) {
  cuda::lookup_scope once_each;
  std::map<device_context, std::vector<size_t>> by_home;
  for (size_t i = 0; i < models.size(); ++i) {
    SHARDWIRE_TRY(home, device_context::of(models[i]));
    by_home[home].push_back(i);
  }
  std::vector<view> made(models.size());
  for (const auto& [home, members] : by_home) {
    int64_t size = 0;
    for (auto i : members)
      size += aligned_for_any_dtype(sizes[i]);
    SHARDWIRE_TRY(block, home.allocate(size));
    for (auto i : members) {
      made[i] = block.with(geometry::dense(dtype::u8, {sizes[i]}));
      block.base += aligned_for_any_dtype(sizes[i]);
    }
  }
  return made;
}

} // namespace shardwire
