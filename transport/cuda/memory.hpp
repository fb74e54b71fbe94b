#pragma once

/// ### What Shardwire allocates
///
/// - Snapshots, a staged copy of the weights, quantised values, the rings for packing, and the copy
///   against which deltas are found all lie on the GPU of their tensors. They come from the driver,
///   which cannot use memory that PyTorch's cache holds free.
/// - A process that sends GPU tensors in messages keeps up to 64 MiB of idle blocks for the next
///   message. At the receiver, a message's tensors of under 1 MiB share one allocation, which lives
///   as long as any of them.
///
/// ### When memory is released
///
/// - A dropped buffer's memory is held until every peer that mapped it has closed it or died. So a
///   frozen reader delays that, as a frozen writer does for host memory.
/// - A dying process's copies can go on after its sockets have closed. So memory that it mapped is
///   held until 0.25 s after its exit, or for `frozen_after` where the kernel does not report the
///   exit.
/// - An idle dma-buf registration keeps freed memory from the GPU for up to a second.
/// - If Shardwire holds the last reference to a view's `owner`, it releases it on a background
///   thread. So the `owner`'s deleter may call `cudaFree`.
///
/// ### Registration
///
/// - With no scanner, Shardwire asks the driver for the allocation behind a tensor, so that its
///   neighbours share a registration. A `cudaMalloc` allocation stays registered while it is idle,
///   and Shardwire notices if it is freed and another appears at its address. Other kinds of memory
///   are registered only while a tensor holds them.
/// - NICs may use seven eighths of a GPU's BAR1 window, which is the part of its memory that other
///   PCI devices can address, or as much as the setting `gpu_window` says. Beyond that, idle
///   registrations are evicted, and then tensors are staged.

// This header does not need cuda.h. All of it is thread-safe, leaves the caller's current context
// as it was, and waits for no work on a GPU. But any call of the driver may wait for the driver's
// own locks, so an event loop makes none: see lookups.hpp.

#include <iosfwd>
#include <string>

#include "shardwire/base/async/future.hpp"
#include "shardwire/base/system/unique_fd.hpp"
#include "shardwire/transport/memory/registration.hpp"

struct CUctx_st;

namespace shardwire::cuda {

using context = CUctx_st*;

struct device_facts {
  std::string name;
  std::string pci;
  int64_t bytes = 0;
  int64_t bar1_bytes = 0; ///< The window through which a NIC sees its memory; 0 if unknown.
  bool has_dma_buf = false;
};

/// Fails if there is none.
expected<int> device_count();
expected<device_facts> describe(int index);
expected<context> primary_context(int index);

/// The size of BAR1, from a GPU's sysfs file `resource`. It is 0 if the file has none.
int64_t bar1_bytes_in(std::istream& resource);

/// The one call that changes the thread's current context, for a thread that runs a user's code.
expected<void> make_current(context home);

/// What one `cuMemAlloc` or one `cuMemMap` gave.
struct allocation {
  address_range range;
  context home = nullptr;
  int device = 0;
  uint64_t id = 0; ///< Never reused. 0 where the driver has no such name for the memory.
  bool is_managed = false;
  /// Differs whenever other pages are at the address, also for mapped memory. 0 if unknown.
  uint64_t pages_id = 0;
};

expected<allocation> allocation_at(const std::byte* address);

/// Null for host memory and for an empty view. Refuses a view that is not where it claims to be.
expected<context> context_of(const view& tensor);

/// Bytes, as U8. They are freed in the background, since that waits for the whole GPU.
expected<view> allocate(context home, int64_t bytes);

/// Runs a task, on some thread, once the memory that was let go before has been freed.
void after_pending_frees(const std::function<void()>& next);

/// The same view. On a GPU its owner is let go in the background, since that may be `cudaFree`.
view with_deferred_release(view tensor);

/// Shareable host memory that GPUs can reach.
struct pinned_memory {
  view host;
  std::byte* on_device = nullptr;
};

future<pinned_memory> allocate_pinned(context home, int64_t bytes);

/// For a range of whole host pages.
expected<unique_fd> export_dma_buf(context home, address_range range);

/// Makes the owner's synchronous copies finish before they return, as a NIC needs.
void prepare_for_nic(const allocation& memory);

/// Makes what a NIC has written visible to kernels that are running, on GPUs that need that.
future<void> flush_nic_writes(std::vector<context> homes);

} // namespace shardwire::cuda
