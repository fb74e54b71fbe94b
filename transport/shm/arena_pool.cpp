#include "shardwire/transport/shm/arena_pool.hpp"

#include "shardwire/base/fail.hpp"

namespace shardwire {

void arena_pool::shed_idle_pages() {
  size_t bytes = 0;
  auto most = static_cast<size_t>(most_bytes_);
  std::multimap<size_t, arena*, std::greater<>> by_idle_bytes;
  size_t retired = 0;
  for (const auto& [is_small, one] : arenas_) {
    auto idle = one->idle_bytes();
    bytes += one->used_bytes() + idle;
    retired += one->is_retired() ? one->size() : 0;
    // One that would give little back is worth more for its warm pages.
    if (idle >= one->size() / 8)
      by_idle_bytes.emplace(idle, one.get());
  }
  for (auto [idle, one] : by_idle_bytes) {
    // Until it is empty, it keeps a descriptor and perhaps a registration, so those are bounded
    // too.
    auto kept = one->used_bytes() > 0 ? one->size() : 0;
    if (bytes <= most || (kept > 0 && retired + kept > most))
      continue;
    one->retire();
    retired += kept;
    bytes -= idle;
  }
  std::erase_if(arenas_, [](const auto& entry) {
    return entry.second->is_retired() && entry.second->used_bytes() == 0;
  });
}

expected<std::shared_ptr<void>> arena_pool::take(int64_t bytes) {
  auto size = arena::rounded(bytes);
  // The smallest that fits, so that small tensors leave large segments free.
  std::shared_ptr<arena> home;
  bool is_small = size <= static_cast<size_t>(segment_bytes_) / 64;
  // A tensor that stays would keep a far larger segment from its next use.
  auto largest = std::max(static_cast<size_t>(segment_bytes_), 2 * size);
  for (const auto& [for_small, one] : arenas_)
    if (for_small == is_small && one->size() <= largest && one->has_room(size) &&
        (!home || one->size() < home->size()))
      home = one;
  if (!home) {
    auto wanted = std::max(static_cast<int64_t>(size), segment_bytes_);
    SHARDWIRE_TRY(segment, shareable_segment::create(wanted));
    home = arenas_.emplace(is_small, std::make_shared<arena>(std::move(segment)))->second;
  }
  auto idle = home->idle_bytes();
  auto memory = home->take(size, true);
  if (home->idle_bytes() + size > idle) // It has taken new pages.
    shed_idle_pages();
  shareable_segment::prepare(static_cast<std::byte*>(memory.get()), size);
  return memory;
}

} // namespace shardwire
