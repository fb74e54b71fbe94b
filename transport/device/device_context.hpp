#pragma once

#include <compare>
#include <span>

#include "shardwire/base/async/future.hpp"
#include "shardwire/tensor/core/view.hpp"
#include "shardwire/transport/cuda/memory.hpp"
#include "shardwire/transport/device/gpu.hpp"

namespace shardwire {

/// Host memory, and where a GPU sees the same bytes.
using pinned_memory = cuda::pinned_memory;

/// Where some memory lives: on the host, or in one context of one GPU. The layers above allocate
/// and wait through this alone, and so treat all devices alike. It is a plain value. Thread-safe.
class device_context {
public:
  /// The host.
  device_context() = default;
  explicit device_context(cuda::context gpu) : gpu_(gpu) {}

  /// An empty view is on the host. It refuses a view that is not where it claims to be.
  static expected<device_context> of(const view& tensor);

  /// The context that a framework uses for that device.
  static expected<device_context> of(device where);

  /// The different GPU contexts of some views.
  static expected<std::vector<device_context>> gpus_of(std::span<const view> tensors);

  /// That of the first view on a GPU, or else the host.
  static expected<device_context> beside(std::span<const view> tensors);

  bool is_host() const { return gpu_ == nullptr; }

  /// For a thread that runs a user's code, which would otherwise work on GPU 0.
  expected<void> make_current() const;

  /// Starts to load the kernels that this device's transfers may need, which can take a while.
  void prepare() const;

  /// Bytes that peers on this host can map. They are a segment of their own, so that no more than
  /// these are ever pinned.
  expected<view> allocate(int64_t bytes) const;

  /// Shareable host memory that this device can copy to and from.
  future<pinned_memory> allocate_on_host(int64_t bytes) const;

  /// Copies a tensor of this GPU straight into such memory, where it lies densely from `position`.
  future<void> copy_to_host(const view& tensor, const pinned_memory& block, int64_t position) const;

  /// Runs a task, on some thread, once the memory that was let go here before has been freed.
  void after_pending_frees(const std::function<void()>& next) const;

  auto operator<=>(const device_context&) const = default; // NOLINT(modernize-use-nullptr)

private:
  friend future<void> work_queued_on(gpu_stream, std::span<const device_context>);

  cuda::context gpu_ = nullptr;
};

/// The same view, which any thread may drop. A GPU's memory is let go in the background, since
/// freeing it waits for the whole GPU.
view with_deferred_release(view tensor);

/// Done when the work that is queued on the stream now has finished. For the host that is at once.
future<void> work_queued_on(gpu_stream stream, std::span<const device_context> devices);
future<void> work_queued_on(gpu_stream stream, std::span<const view> tensors);

/// A dense tensor in a block of bytes.
inline view dense_at(const view& block, int64_t position, dtype type, dims shape) {
  return {block.data() + position, geometry::dense(type, std::move(shape)), block.owner,
          block.device};
}

/// The first multiple of every element's size, and of a cache line, from `bytes` on.
int64_t aligned_for_any_dtype(int64_t bytes);

/// Room of these sizes, each where its model is, in one segment for each device.
expected<std::vector<view>> allocate_beside(const std::vector<view>& models, const dims& sizes);

} // namespace shardwire
