// Takes the place of the files that need the CUDA Toolkit. With no context, most are never called.

#include "shardwire/base/fail.hpp"
#include "shardwire/transport/cuda/sharing.hpp"
#include "shardwire/transport/cuda/work.hpp"

namespace shardwire::cuda {
namespace {

unexpected absent() {
  return fail(errc::unavailable,
              "this build has no GPU support; build it again with the CUDA Toolkit installed");
}

} // namespace

expected<int> device_count() {
  return absent();
}

expected<device_facts> describe(int) {
  return absent();
}

expected<context> primary_context(int) {
  return absent();
}

expected<void> make_current(context) {
  return absent();
}

expected<allocation> allocation_at(const std::byte*) {
  return absent();
}

expected<context> context_of(const view& tensor) {
  if (tensor.device.kind != device_kind::cuda || tensor.geometry.elements() == 0)
    return nullptr;
  return absent();
}

expected<view> allocate(context, int64_t) {
  return absent();
}

void after_pending_frees(const std::function<void()>& next) {
  next();
}

view with_deferred_release(view tensor) {
  return tensor;
}

future<pinned_memory> allocate_pinned(context, int64_t) {
  return future<pinned_memory>::of(absent());
}

expected<unique_fd> export_dma_buf(context, address_range) {
  return absent();
}

void prepare_for_nic(const allocation&) {}

// NOLINTNEXTLINE(performance-unnecessary-value-param)
future<void> flush_nic_writes(std::vector<context>) {
  return future<void>::of({});
}

future<std::vector<exported>> export_allocations(address_range) {
  return future<std::vector<exported>>::of(absent());
}

std::shared_ptr<imported> imported::begin(context) {
  return nullptr;
}

// NOLINTNEXTLINE(performance-unnecessary-value-param)
future<void> run_copies(std::vector<device_copy>, lane, copy_watcher) {
  return future<void>::of(absent());
}

future<void> run_digests(std::span<const digest_part>, std::span<const size_t>, uint64_t,
                         std::span<digest>) {
  return future<void>::of(absent());
}

// NOLINTNEXTLINE(performance-unnecessary-value-param)
future<void> run_quantising(context, std::vector<quantise_arguments>) {
  return future<void>::of(absent());
}

future<void> run_comparisons(context, std::span<const compare_task>, std::span<uint32_t>) {
  return future<void>::of(absent());
}

future<void> run_patches(context, const std::vector<device_patch>&) {
  return future<void>::of(absent());
}

future<void> load_kernels(context) {
  return future<void>::of(absent());
}

future<uint64_t> run_atomic(context, std::byte*, std::optional<uint64_t>, uint64_t) {
  return future<uint64_t>::of(absent());
}

future<void> work_queued_on(gpu_stream, std::span<const context>) {
  return future<void>::of({});
}

} // namespace shardwire::cuda
