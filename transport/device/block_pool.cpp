#include "shardwire/transport/device/block_pool.hpp"

#include <bit>

#include "shardwire/base/fail.hpp"

namespace shardwire {

expected<view> block_pool::take(int gpu, int64_t bytes) {
  if (bytes < pooled_.begin || bytes > pooled_.end)
    return allocate_(gpu, bytes);
  // Similar sizes share their blocks, which wastes a quarter at most.
  auto step = std::max(static_cast<int64_t>(std::bit_floor<uint64_t>(bytes) / 4), int64_t{4096});
  auto size = std::max((bytes + step - 1) / step * step, step);
  std::unique_lock lock{mutex_};
  is_resting_ = false;
  auto idle = idle_.extract({gpu, size});
  idle_bytes_ -= idle ? size : 0;
  lock.unlock();
  SHARDWIRE_TRY(block, idle ? std::move(idle.mapped()) : allocate_(gpu, size));
  auto lent = block.with(geometry::dense(dtype::u8, {bytes}));
  lent.owner = {lent.base, [weak = weak_from_this(), gpu, kept = std::move(block)](void*) mutable {
                  auto ended = std::move(kept);
                  if (auto self = weak.lock())
                    self->give_back(gpu, std::move(ended));
                }};
  return lent;
}

void block_pool::give_back(int gpu, view block) {
  std::pair key{gpu, block.geometry.bytes()};
  std::lock_guard lock{mutex_};
  if (is_resting_ || idle_bytes_ + key.second > most_idle_bytes_)
    return;
  idle_bytes_ += key.second;
  idle_.emplace(key, std::move(block));
}

void block_pool::rest() {
  std::unique_lock lock{mutex_};
  is_resting_ = true;
  idle_bytes_ = 0;
  auto freed = std::exchange(idle_, {});
  lock.unlock();
}

} // namespace shardwire
