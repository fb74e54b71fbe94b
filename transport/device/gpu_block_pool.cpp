#include "shardwire/transport/device/gpu_block_pool.hpp"

#include <bit>

#include "shardwire/base/fail.hpp"
#include "shardwire/transport/device/gpu.hpp"

namespace shardwire {
namespace {

constexpr int64_t largest_pooled_block = 16 << 20;
constexpr int64_t most_idle_block_bytes = 64 << 20;

} // namespace

expected<view> gpu_block_pool::take(int gpu, int64_t bytes) {
  if (bytes > largest_pooled_block)
    return allocate_on_gpu(gpu, dtype::u8, {bytes});
  auto size = static_cast<int64_t>(std::bit_ceil<uint64_t>(std::max<int64_t>(bytes, 4096)));
  std::unique_lock lock{mutex_};
  auto idle = idle_.extract({gpu, size});
  idle_bytes_ -= idle ? size : 0;
  lock.unlock();
  SHARDWIRE_TRY(block, idle ? std::move(idle.mapped()) : allocate_on_gpu(gpu, dtype::u8, {size}));
  auto lent = block.with(geometry::dense(dtype::u8, {bytes}));
  lent.owner = {lent.base, [weak = weak_from_this(), kept = std::move(block)](void*) mutable {
                  auto ended = std::move(kept);
                  if (auto self = weak.lock())
                    self->give_back(std::move(ended));
                }};
  return lent;
}

void gpu_block_pool::give_back(view block) {
  std::pair key{block.device.index, block.geometry.bytes()};
  std::lock_guard lock{mutex_};
  if (is_closed_ || idle_bytes_ + key.second > most_idle_block_bytes)
    return;
  idle_bytes_ += key.second;
  idle_.emplace(key, std::move(block));
}

void gpu_block_pool::close() {
  std::lock_guard lock{mutex_};
  is_closed_ = true;
  idle_.clear();
  idle_bytes_ = 0;
}

} // namespace shardwire
