#include "shardwire/transport/verbs/gpu_registrar.hpp"

#include "shardwire/base/encoding/text.hpp"
#include "shardwire/base/fail.hpp"
#include "shardwire/transport/memory/segment_map.hpp"

namespace shardwire {
namespace {

address_range rounded_out(address_range range, uintptr_t step) {
  auto begin = reinterpret_cast<uintptr_t>(range.begin);
  auto end = reinterpret_cast<uintptr_t>(range.end);
  return {range.begin - begin % step, range.end + (step - end % step) % step};
}

unexpected refusal(int cause, const std::string& what) {
  return fail(cause == ENOMEM ? errc::limit : errc::unavailable, "{}: {}", what, errno_text(cause));
}

} // namespace

expected<std::shared_ptr<gpu_registrar::window>> gpu_registrar::window_of(int index) {
  std::lock_guard lock{mutex_};
  if (!windows_.contains(index)) {
    SHARDWIRE_TRY(facts, cuda::describe(index));
    // The driver and other libraries need some of it too.
    auto size = context_.options.gpu_window > 0 ? context_.options.gpu_window
                : facts.bar1_bytes > 0          ? facts.bar1_bytes / 8 * 7
                                                : INT64_MAX;
    windows_[index].reset(new window{facts, size});
  }
  return windows_[index];
}

/// A dma-buf keeps freed memory from its GPU, and nothing announces a free.
void gpu_registrar::watch_for_frees() {
  if (next_look_ || is_closed_)
    return;
  next_look_.emplace(context_.loop, std::chrono::seconds{1}, [this] {
    next_look_.reset();
    // One look at a time, or a driver that waits would come to hold up every copy thread.
    if (!is_looking_.exchange(true))
      context_.workers.post([this] {
        context_.segments.forget_freed_allocations();
        is_looking_ = false;
      });
    std::lock_guard lock{mutex_};
    if (std::any_of(windows_.begin(), windows_.end(),
                    [](const auto& entry) { return entry.second->used > 0; }))
      watch_for_frees();
  });
}

void gpu_registrar::close() {
  is_closed_ = true;
  next_look_.reset();
}

expected<std::shared_ptr<const void>> gpu_registrar::reserve(const memory_range& range) {
  if (context_.options.gpu_direct == "off") {
    context_.gpu.note_refusal("rdma", "gpu_direct is off");
    return fail(errc::unavailable, "gpu_direct is off");
  }
  SHARDWIRE_TRY(own, window_of(range.device.index));
  constexpr uintptr_t gpu_page = 64 << 10;
  auto bytes = rounded_out(range, gpu_page).size();
  bool fits = (own->used += bytes) <= own->size;
  std::shared_ptr<const void> room{nullptr,
                                   [own = own, bytes](const void*) { own->used -= bytes; }};
  if (fits)
    return room;
  auto full = fail(errc::limit,
                   "{} more would not fit the {} of GPU {} that NICs can address (its BAR1 window, "
                   "or the setting gpu_window); drop some buffers, or enable resizable BAR",
                   format_bytes(bytes), format_bytes(own->size), range.device.index);
  context_.gpu.note_refusal("rdma", full.value().cause);
  return full;
}

expected<verbs_ptr<ibv_mr>> gpu_registrar::by_dma_buf(const rail& port, const memory_range& range,
                                                      cuda::context home) {
  SHARDWIRE_TRY(own, window_of(range.device.index));
  if (!own->facts.has_dma_buf)
    return fail(errc::unavailable,
                "the GPU's driver does not support dma-buf; install NVIDIA's open kernel module");
  auto pages = rounded_out(range, ::getpagesize());
  auto file = cuda::export_dma_buf(home, pages);
  if (!file)
    return fail(errc::unavailable, "{}", file.error().cause);
  if (auto* made = port.api.reg_dmabuf_mr(port.domain.get(), 0, pages.size(),
                                          reinterpret_cast<uintptr_t>(pages.begin), file->get(),
                                          access_flags(true)))
    return verbs_ptr<ibv_mr>{made, port.api.dereg_mr};
  int cause = errno;
  return refusal(cause, port.name + " does not take it");
}

expected<verbs_ptr<ibv_mr>> gpu_registrar::by_peermem(const rail& port,
                                                      const memory_range& range) const {
  if (auto* made =
          port.api.reg_mr(port.domain.get(), range.begin, range.size(), access_flags(true)))
    return verbs_ptr<ibv_mr>{made, port.api.dereg_mr};
  int cause = errno;
  return refusal(cause, port.name + " does not take a GPU's address (is nvidia-peermem loaded?)");
}

expected<verbs_ptr<ibv_mr>> gpu_registrar::register_on(const rail& port,
                                                       const memory_range& range) {
  auto memory = cuda::allocation_at(range.begin);
  if (!memory || memory->is_managed) {
    auto cause =
        memory ? "managed memory may move, so a NIC cannot register it; allocate with cudaMalloc"
               : memory.error().cause;
    context_.gpu.note_refusal("rdma", cause);
    return fail(errc::unavailable, "{}", cause);
  }
  cuda::prepare_for_nic(*memory);
  std::optional<error> worst;
  for (const std::string route : {"dma-buf", "peermem"}) {
    auto made = context_.options.gpu_direct != "auto" && context_.options.gpu_direct != route
                    ? fail(errc::unavailable, "gpu_direct is {}", context_.options.gpu_direct)
                : route == "dma-buf" ? by_dma_buf(port, range, memory->home)
                                     : by_peermem(port, range);
    if (made) {
      context_.gpu.count_registration(route);
      context_.loop.post([this] { watch_for_frees(); });
      return made;
    }
    context_.gpu.note_refusal(route, made.error().cause);
    if (!worst || worst->code != errc::limit)
      worst = made.error();
  }
  return unexpected{*worst};
}

} // namespace shardwire
