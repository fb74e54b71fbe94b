#pragma once

/// Every call that takes a `view` also takes one in the memory of an NVIDIA GPU, with the same
/// guarantees. To make one, pass a device pointer to `view::dense` and set the view's `device` to
/// `{device_kind::cuda, index}`, or call `allocate_on_gpu`. The page "Transports and memory" has
/// the requirements, and the rules for streams, routes and memory.
///
/// These functions need no runtime, and may be called from any thread. The first call loads the
/// driver, which can take seconds.

#include "shardwire/base/async/future.hpp"
#include "shardwire/tensor/core/view.hpp"

namespace shardwire {

/// A CUDA stream, as in `gpu_stream{stream}`. An operation that takes one starts when the work that
/// is queued on it at the call has finished, and no thread of yours waits for that. It fails with
/// `errc::invalid_argument` if the stream is capturing a graph. The stream is ignored for host
/// memory.
struct gpu_stream {
  /// A `cudaStream_t` or `CUstream`. Null means the default stream of the context that owns the
  /// memory.
  void* handle = nullptr;

  /// Waits for nothing. Use it for memory that is known to be ready.
  static gpu_stream none() { return {reinterpret_cast<void*>(intptr_t{-1})}; }

  bool operator==(const gpu_stream&) const = default;
};

/// How many GPUs this process sees, which is at least 1. Fails with `errc::unavailable`, and the
/// reason, if there is no GPU or no driver, or this build has no GPU support.
expected<int> gpu_count();

/// Allocates a row-major tensor of that `type` and `shape` on GPU number `index`, in memory that
/// peers on this host can map. Its content is undefined. It is freed in the background once the
/// last copy of the view's `owner` is gone. Fails as `gpu_count` does, with
/// `errc::invalid_argument` if there is no such GPU or the shape is not valid, and with
/// `errc::limit` if the GPU's memory is full.
expected<view> allocate_on_gpu(int index, dtype type, dims shape);

/// Loads Shardwire's kernels on GPU number `index`. The driver may wait for all work on that GPU to
/// do so. The first buffer, publisher or subscriber on a GPU starts the loading by itself, so call
/// this only to wait for its end, as before a collective that depends on a first transfer. Fails as
/// `gpu_count` does, and with `errc::invalid_argument` if there is no such GPU.
future<void> warm_up_gpu(int index);

} // namespace shardwire
