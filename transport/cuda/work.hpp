#pragma once

/// `expose`, `read`, `write`, `post`, `convert`, `publish`, `pull`, `commit` and `verify` are
/// ordered after a CUDA stream. They start when the work that is queued on it at the call has
/// finished, and none of your threads or actors waits for that. In C++ the stream is an argument:
/// the default is the default stream of the memory's context, and `gpu_stream::none()` waits for
/// nothing. A stream that is capturing a graph is refused, and a capture on another stream is not
/// disturbed.
///
/// Work that you queue after a result, on any stream, sees the data. A buffer's owner learns of a
/// peer's write through `on_write`.
///
/// A subscriber's hook runs with the GPU of its weights current, and a mesh's actor with the GPU of
/// its rank. A pull waits for the work that its hook has queued on the default stream, or on
/// PyTorch's current one.
///
/// ### What can delay a transfer
///
/// Transfers use Shardwire's own streams, and never synchronise a device. Three things can still
/// make one wait for unrelated work.
///
/// - **Loading kernels.** The driver may wait for the whole GPU when it loads them. Shardwire loads
///   them in the background as soon as a buffer, publisher or subscriber is made on that GPU, and
///   plain copies go on meanwhile. Before a collective that depends on a first transfer, wait for
///   `warm_up_gpu(index)`, in Python `sw.warm_up_gpu().get()`.
/// - **Freeing and unmapping.** These wait for the whole GPU, and other calls to the driver may
///   then wait too. Shardwire does them on a separate thread for each GPU. It never calls the
///   driver on an event loop or while it holds Python's GIL, so transfers of host memory go on.
/// - **Hardware queues.** All streams share `CUDA_DEVICE_MAX_CONNECTIONS` queues, 8 by default. A
///   copy waits behind whatever is in its queue, and even a timeout cannot end it sooner.
///   `shardwire doctor` warns if the number is lower. Raise it, or if a trainer needs it at 1,
///   transfer while the GPU is idle.
///
/// ### Kernel launches
///
/// One launch serves up to several thousand pieces of tensors. It takes them from a table in pinned
/// host memory, and each CUDA context has 12 MiB of such tables. A contiguous piece gets a
/// `cuMemcpyAsync` of its own from 32 MiB on, or from 1 MiB if it crosses the PCIe bus. The driver
/// is asked about each allocation, and not about each tensor in it. So a publish or a pull makes
/// only a few calls to the driver for each allocation, for each batch of bytes, and for every
/// thousand pieces.

// One thread queues all of this work and polls for its end (queueing.hpp, progress_thread.hpp), so
// no caller waits. A future here is done only when its work has left the GPU. Thread-safe.

#include <span>

#include "shardwire/tensor/kernels/copy_pattern.hpp"
#include "shardwire/tensor/kernels/delta.hpp"
#include "shardwire/tensor/kernels/digest.hpp"
#include "shardwire/transport/cuda/delta_kernel.hpp"
#include "shardwire/transport/cuda/memory.hpp"
#include "shardwire/transport/cuda/quantise_kernel.hpp"
#include "shardwire/transport/device/gpu.hpp"

namespace shardwire::cuda {

inline number_format format_of(dtype type) {
  switch (type) {
    case dtype::f16: return number_format::f16;
    case dtype::bf16: return number_format::bf16;
    case dtype::f32: return number_format::f32;
    case dtype::f64: return number_format::f64;
    default: return number_format::bits;
  }
}

/// A strided copy or cast between addresses that one context can reach.
struct device_copy {
  context home = nullptr;
  const std::byte* source = nullptr; ///< The first element.
  std::byte* target = nullptr;
  copy_pattern pattern; ///< For a cast, its run counts elements.
  dtype from = dtype::u8;
  dtype to = dtype::u8;
  std::string tensor; ///< What the error calls it if a cast overflows.

  static device_copy between(context home, const view& source, const view& target,
                             const std::string& tensor = {});
};

/// Each has a stream, so that the two directions of the bus overlap.
enum class lane : uint8_t { on_device, to_host, from_host };

/// These run on the GPU's thread.
struct copy_watcher {
  std::function<expected<void>()> may_go_on; ///< Asked between batches.
  std::function<void(int64_t bytes, int64_t requests)> count;
};

// A cancel ends each of these after the batches that are queued.

/// So does a cast that makes a finite value infinite. The copies run in no particular order.
future<void> run_copies(std::vector<device_copy> copies, lane where, copy_watcher watcher = {});

/// Adds the digest of each chosen part, which is on a GPU, to its entry of `sums`. Both `parts` and
/// `sums` must outlive the work.
future<void> run_digests(std::span<const digest_part> parts, std::span<const size_t> chosen,
                         uint64_t seed, std::span<digest> sums);

/// The steps run side by side, so none may need another's result.
future<void> run_quantising(context home, std::vector<quantise_arguments> steps);

/// Gives each task's number of records in `changes`. Both lists must outlive the work.
future<void> run_comparisons(context home, std::span<const compare_task> tasks,
                             std::span<uint32_t> changes);

/// Changes, and the memory that they were decoded for. Both must outlive the work.
struct device_patch {
  const view* target = nullptr;
  const change_list* changes = nullptr;
};

/// The targets must not overlap.
future<void> run_patches(context home, const std::vector<device_patch>& patches);

/// Adds `operand`, or swaps it in where the word equals `compare`. Gives the old value.
future<uint64_t> run_atomic(context home, std::byte* word, std::optional<uint64_t> compare,
                            uint64_t operand);

/// Loads a context's kernels in the background, unless it has them. That may wait for the work that
/// is on the GPU, so whoever will need them asks early.
future<void> load_kernels(context home);

/// Done when the work that is queued on the stream now has finished. `homes` are the contexts whose
/// default stream a special handle stands for. With none, it is done at once.
future<void> work_queued_on(gpu_stream stream, std::span<const context> homes);

/// The different contexts of some views.
expected<std::vector<context>> contexts_of(std::span<const view> tensors);

future<void> work_queued_on(gpu_stream stream, std::span<const view> tensors);

} // namespace shardwire::cuda
