#include "shardwire/transport/shm/arena.hpp"

#include <sys/mman.h>

#include "shardwire/base/system/forks.hpp"
#include "shardwire/transport/shm/huge_pages.hpp"

namespace shardwire {

arena::arena(std::shared_ptr<shareable_segment> segment) : segment_(std::move(segment)) {
  add_gap(0, segment_->size());
}

size_t arena::rounded(size_t bytes) {
  constexpr size_t alignment = 64;
  return (std::max<size_t>(bytes, 1) + alignment - 1) / alignment * alignment;
}

bool arena::has_room(size_t size) {
  std::lock_guard lock{mutex_};
  return !is_retired_ && by_size_.lower_bound({size, 0}) != by_size_.end();
}

size_t arena::used_bytes() {
  std::lock_guard lock{mutex_};
  return size() - free_bytes_;
}

size_t arena::idle_bytes() {
  std::lock_guard lock{mutex_};
  return is_retired_ ? 0 : touched_bytes_ - (size() - free_bytes_);
}

void arena::retire() {
  std::lock_guard lock{mutex_};
  is_retired_ = true;
  for (auto [offset, size] : by_offset_)
    discard_pages(offset, size);
}

bool arena::is_retired() {
  std::lock_guard lock{mutex_};
  return is_retired_;
}

void arena::discard_pages(size_t offset, size_t size) const {
  auto first = (offset + huge_page - 1) / huge_page * huge_page;
  auto end = (offset + size) / huge_page * huge_page;
  if (first < end)
    ::madvise(segment_->base() + first, end - first, MADV_REMOVE);
}

std::shared_ptr<void> arena::take(size_t size, bool is_private) {
  std::unique_lock lock{mutex_};
  auto best = by_size_.lower_bound({size, 0});
  if (best == by_size_.end() || is_retired_)
    return nullptr;
  auto [gap, offset] = *best;
  remove_gap(offset, gap);
  add_gap(offset + size, gap - size);
  touched_bytes_ = std::max(touched_bytes_, offset + size);
  lock.unlock();
  // Reset by hand, or a weak reference to the tensor would keep the whole arena.
  return {segment_->base() + offset, [owner = shared_from_this(), start = offset, size, is_private,
                                      forks = forks_so_far()](std::byte*) mutable {
            if (is_private || forks == forks_so_far())
              owner->give_back(start, size);
            owner.reset();
          }};
}

void arena::give_back(size_t offset, size_t size) {
  std::lock_guard lock{mutex_};
  if (auto next = by_offset_.find(offset + size); next != by_offset_.end()) {
    size += next->second;
    remove_gap(next->first, next->second);
  }
  if (auto after = by_offset_.lower_bound(offset); after != by_offset_.begin()) {
    if (auto [begin, gap] = *std::prev(after); begin + gap == offset) {
      remove_gap(begin, gap);
      offset = begin;
      size += gap;
    }
  }
  add_gap(offset, size);
  if (is_retired_)
    discard_pages(offset, size);
}

void arena::add_gap(size_t offset, size_t size) {
  if (size > 0) {
    by_offset_.emplace(offset, size);
    by_size_.emplace(size, offset);
    free_bytes_ += size;
  }
}

void arena::remove_gap(size_t offset, size_t size) {
  by_offset_.erase(offset);
  by_size_.erase({size, offset});
  free_bytes_ -= size;
}

} // namespace shardwire
