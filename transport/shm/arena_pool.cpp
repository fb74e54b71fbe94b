#include "shardwire/transport/shm/arena_pool.hpp"

#include "shardwire/base/fail.hpp"

namespace shardwire {

void arena_pool::make_room_for(int64_t bytes) {
  std::multimap<size_t, arena*, std::greater<>> by_free_bytes;
  for (const auto& one : arenas_) {
    auto free = one->free_bytes();
    bytes += static_cast<int64_t>(one->size() - (one->is_retired() ? free : 0));
    // One that is nearly full would give little back, and lose its warm pages for that.
    if (!one->is_retired() && free >= one->size() / 8)
      by_free_bytes.emplace(free, one.get());
  }
  for (auto [free, one] : by_free_bytes) {
    if (bytes <= most_bytes_)
      break;
    one->retire();
    bytes -= static_cast<int64_t>(free);
  }
  std::erase_if(arenas_, [](const auto& one) {
    return one->is_retired() && one->free_bytes() == one->size();
  });
}

expected<std::shared_ptr<void>> arena_pool::take(int64_t bytes) {
  auto size = arena::rounded(bytes);
  // The smallest that fits, so that small tensors leave large segments free.
  std::shared_ptr<arena> home;
  for (const auto& one : arenas_)
    if (one->has_room(size) && (!home || one->size() < home->size()))
      home = one;
  if (!home) {
    auto wanted = std::max(static_cast<int64_t>(size), segment_bytes_);
    make_room_for(wanted);
    SHARDWIRE_TRY(segment, shareable_segment::create(wanted));
    home = arenas_.emplace_back(std::make_shared<arena>(std::move(segment)));
  }
  auto memory = home->take(size, true);
  shareable_segment::prepare(static_cast<std::byte*>(memory.get()), size);
  return memory;
}

} // namespace shardwire
