#include "shardwire/services/tables/budget_allocator.hpp"

#include "shardwire/base/fail.hpp"
#include "shardwire/transport/shm/shareable.hpp"

namespace shardwire::tables {

budget_allocator::budget_allocator(device_context home, int64_t budget) : home_(home) {
  // New host pages cost more than the copy into them. Past the budget, there are only gaps.
  constexpr int64_t largest_segment = int64_t{1} << 30;
  if (home.is_host() && budget > 0)
    pool_.emplace(std::min(budget, largest_segment), budget);
}

expected<view> budget_allocator::allocate_bytes(int64_t bytes) {
  if (!home_.is_host())
    return home_.allocate(bytes);
  if (!pool_)
    return allocate_shareable(dtype::u8, {bytes});
  SHARDWIRE_TRY(memory, pool_->take(bytes));
  return view::dense(memory.get(), dtype::u8, {bytes}, memory);
}

expected<view> budget_allocator::allocate(const geometry& dense) {
  auto bytes = dense.bytes();
  SHARDWIRE_TRY(block, allocate_bytes(bytes));
  peak_ = std::max(peak(), used_ += bytes);
  auto made = block.with(dense);
  made.owner = {made.base,
                [self = shared_from_this(), bytes, memory = std::move(block.owner)](void*) mutable {
                  memory.reset();
                  auto count = [self, bytes] { self->count_release(bytes); };
                  self->home_.after_pending_frees(count);
                }};
  return made;
}

void budget_allocator::count_release(int64_t bytes) {
  std::unique_lock lock{mutex_};
  used_ -= bytes;
  released_.notify_all();
  auto listener = listener_;
  lock.unlock();
  if (listener)
    listener();
}

void budget_allocator::on_release(std::function<void()> listener) {
  std::lock_guard lock{mutex_};
  listener_ = std::move(listener);
}

bool budget_allocator::await_at_most(int64_t bytes, duration timeout) {
  std::unique_lock lock{mutex_};
  return released_.wait_for(lock, timeout, [&] { return used_ <= bytes; });
}

} // namespace shardwire::tables
