#pragma once

// NVIDIA GPUs. Their driver is loaded when device memory is first used.

#include "shardwire/base/async/future.hpp"
#include "shardwire/tensor/core/view.hpp"

namespace shardwire {

/// A `cudaStream_t` or `CUstream`. A call that takes one starts only when the work that is queued
/// on it at that moment has finished. It has no effect on host memory.
struct gpu_stream {
  void* handle = nullptr; ///< The default stream of the memory's own context.

  /// For memory that is known to be ready.
  static gpu_stream none() { return {reinterpret_cast<void*>(intptr_t{-1})}; }

  bool operator==(const gpu_stream&) const = default;
};

/// Fails as `errc::unavailable`, with the reason, where there is none.
expected<int> gpu_count();

/// A row-major tensor that peers on this host can map. Its content is undefined.
expected<view> allocate_on_gpu(int index, dtype type, dims shape);

/// Loads Shardwire's kernels on a GPU, which may wait for all work that is queued there. The first
/// buffer, publisher or subscriber on a GPU starts that by itself; this is for waiting until it
/// ends.
future<void> warm_up_gpu(int index);

} // namespace shardwire
