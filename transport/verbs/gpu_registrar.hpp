#pragma once

#include <map>

#include "shardwire/transport/backend.hpp"
#include "shardwire/transport/cuda/memory.hpp"
#include "shardwire/transport/verbs/rail.hpp"

namespace shardwire {

/// GPUDirect RDMA: registers GPU memory by dma-buf, or else through nvidia-peermem. Thread-safe.
/// `errc::unavailable` means that the memory has to be staged.
class gpu_registrar {
public:
  explicit gpu_registrar(const backend_context& context) : context_(context) {}

  /// On the loop.
  void close();

  /// Room in the GPU's BAR1 window, until the result is released.
  expected<std::shared_ptr<const void>> reserve(const memory_range& range);

  /// Requests address it as this process does.
  expected<verbs_ptr<ibv_mr>> register_on(const rail& port, const memory_range& range);

private:
  struct window {
    cuda::device_facts facts;
    int64_t size = 0;
    std::atomic<int64_t> used = 0;
  };

  expected<std::shared_ptr<window>> window_of(int index);
  expected<verbs_ptr<ibv_mr>> by_dma_buf(const rail& port, const memory_range& range,
                                         cuda::context home);
  expected<verbs_ptr<ibv_mr>> by_peermem(const rail& port, const memory_range& range) const;

  void watch_for_frees();

  backend_context context_;
  std::mutex mutex_;
  std::map<int, std::shared_ptr<window>> windows_;
  std::atomic<bool> is_looking_ = false;
  std::optional<timer> next_look_; ///< These two belong to the loop.
  bool is_closed_ = false;
};

} // namespace shardwire
